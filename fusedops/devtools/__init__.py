"""Offline compilation and inspection, and the tuner."""
