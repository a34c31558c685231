"""Adapters that run other libraries on fusedops: transformers and flash-attn."""
