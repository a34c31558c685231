"""RoPE, and writes to the KV cache."""
