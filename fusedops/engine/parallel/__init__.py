"""Tensor parallelism: sharding, the TP group, and compute-communication overlap."""
