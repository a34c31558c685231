"""AllReduce + RMSNorm between tensor-parallel ranks."""
