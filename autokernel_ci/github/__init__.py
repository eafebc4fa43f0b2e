"""Branches and pull requests."""
