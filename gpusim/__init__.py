"""A simulated NVIDIA GPU, for testing compiled Triton kernels on a CPU. See docs/simulator.md."""

from gpusim.control import Launch, concurrent_streams, count_launches, interleaved, omitting
from gpusim.native import simulated_card

__all__ = [
    "Launch",
    "concurrent_streams",
    "count_launches",
    "interleaved",
    "omitting",
    "simulated_card",
]
