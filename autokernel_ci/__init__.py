"""Faster kernels for PyTorch models, found nightly and merged as pull requests."""
