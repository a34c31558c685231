"""Attention backward."""
