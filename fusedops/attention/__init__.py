"""Paged attention, RoPE and cache writes."""
