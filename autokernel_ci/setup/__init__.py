"""Sets a repository up, and checks how it is set up."""
