"""RMSNorm, and add + RMSNorm."""
