"""Reads a model from the Hub or a folder."""
