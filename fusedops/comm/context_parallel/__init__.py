"""Attention over one packed batch whose tokens are split between ranks."""
