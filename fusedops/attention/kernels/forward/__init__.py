"""Attention forward: the portable kernel, its planned form, and the one for Hopper."""
