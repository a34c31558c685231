"""The 4-bit format, its quantizers and the W4A4 GEMM."""
