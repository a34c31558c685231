"""Peer memory, barriers and timeouts, and AllReduce + RMSNorm on top of them."""
