"""Continuous batching and the paged KV cache's bookkeeping, in plain Python without torch."""
