"""The regression gate: base against head, on one device in one job."""
