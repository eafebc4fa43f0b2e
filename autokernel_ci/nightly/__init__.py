"""The steps of a night, which are the same on one runner as on many."""
