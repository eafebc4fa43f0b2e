"""Finds the best free way to run a job."""
