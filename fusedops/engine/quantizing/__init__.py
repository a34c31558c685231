"""Turns a float model into a quantized folder."""
