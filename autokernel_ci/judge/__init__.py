"""Verdicts on candidates: correctness and time, measured in a worker process."""
