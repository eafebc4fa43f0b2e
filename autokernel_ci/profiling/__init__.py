"""Finds a workload's sites, records their cases and recognises their families."""
