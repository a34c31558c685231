"""Packed and paged attention, its planner, RoPE and cache writes."""
