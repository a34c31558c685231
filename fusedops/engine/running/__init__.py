"""Runs a scheduled step on the device: its inputs, the KV cache, CUDA graphs and sampling."""
