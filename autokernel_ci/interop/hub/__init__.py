"""Exports a kernel as a repository that Hugging Face's `kernels` package loads."""
