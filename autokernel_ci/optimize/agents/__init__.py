"""Agents propose candidates. They decide nothing."""
