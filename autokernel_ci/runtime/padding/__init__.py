"""The recipe option `skip-padding`: a pass that runs a graph on the tokens that somebody reads."""
