"""The GPUs that can be simulated, with the limits in the CUDA programming guide."""

from typing import NamedTuple

KIB, GIB = 2**10, 2**30


class Card(NamedTuple):
    model: str
    major: int
    minor: int
    num_sms: int
    shared_bytes_per_block: int
    shared_bytes_per_sm: int
    threads_per_sm: int
    programs_per_sm: int
    memory_bytes: int
    executes: bool = True  # otherwise kernels are loaded and launched, but write nothing

    @property
    def name(self) -> str:
        """Not a real card's, so that no result or tuned table is mistaken for that card's."""
        return f"Simulated {self.model}"


CARDS = {
    "t4": Card("T4", 7, 5, 40, 64 * KIB, 64 * KIB, 1024, 16, 15 * GIB, executes=False),
    "a100": Card("A100", 8, 0, 108, 163 * KIB, 164 * KIB, 2048, 32, 80 * GIB),
    "3090": Card("RTX 3090", 8, 6, 82, 99 * KIB, 100 * KIB, 1536, 16, 24 * GIB),
    "4090": Card("RTX 4090", 8, 9, 128, 99 * KIB, 100 * KIB, 1536, 24, 24 * GIB),
    "h100": Card("H100", 9, 0, 132, 227 * KIB, 228 * KIB, 2048, 32, 80 * GIB),
    "b200": Card("B200", 10, 0, 148, 227 * KIB, 228 * KIB, 2048, 32, 180 * GIB, executes=False),
    "5090": Card("RTX 5090", 12, 0, 170, 99 * KIB, 100 * KIB, 1536, 24, 32 * GIB),
}
