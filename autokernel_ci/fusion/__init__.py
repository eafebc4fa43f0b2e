"""Writes kernels from a region's operators: small functions, which a template's main loop calls."""
