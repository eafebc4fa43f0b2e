"""A whole workload, with and without kernels."""
