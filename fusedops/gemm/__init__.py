"""Quantized weight formats, their quantizers and their GEMMs."""
