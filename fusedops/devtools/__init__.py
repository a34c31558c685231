"""Tools for kernel authors that need no GPU."""
