"""The LM head fused with log-softmax."""
