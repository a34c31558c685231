"""Triton kernels for linear attention."""
