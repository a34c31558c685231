"""Triton kernels for DoRA."""
