"""Whether a kernel computes what the original computes."""
