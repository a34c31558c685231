"""The kernel that dispatches, runs the experts and combines, and its launcher."""
