"""Routing, the grouped GEMM and the fused expert layer."""
