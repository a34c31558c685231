"""What the rules for tile sizes need to know about a GPU."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

KIB = 1024


@dataclass(frozen=True)
class DeviceFacts:
    arch: str
    num_sms: int
    shared_bytes: int  # the most that one program may use

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def has_wgmma(self) -> bool:
        """Whether tensor cores read tiles from shared memory, leaving registers for larger sums."""
        return self.arch == "sm_90"

    def stages_that_fit(self, stage_bytes: int, wanted: int, reserved_bytes: int = 0) -> int:
        """The deepest pipeline, up to `wanted`, whose buffers fit in shared memory."""
        if not self.is_nvidia:
            wanted = min(wanted, 2)  # AMD's pipeliner stages through registers
        return max(1, min(wanted, (self.shared_bytes - reserved_bytes) // stage_bytes))


# One card to stand for each architecture when compiling without it.
KNOWN_DEVICES = {
    facts.arch: facts
    for facts in (
        DeviceFacts("sm_80", 108, 163 * KIB),  # A100
        DeviceFacts("sm_89", 128, 99 * KIB),  # RTX 4090
        DeviceFacts("sm_90", 132, 227 * KIB),  # H100 SXM
        DeviceFacts("sm_100", 148, 227 * KIB),  # B200
        DeviceFacts("sm_120", 170, 99 * KIB),  # RTX 5090
        DeviceFacts("gfx942", 304, 64 * KIB),  # MI300X
    )
}


@functools.cache
def query_gpu(index: int) -> DeviceFacts:
    gpu: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip is not None:
        arch, shared_bytes = gpu.gcnArchName.partition(":")[0], gpu.shared_memory_per_block
    else:
        arch, shared_bytes = f"sm_{gpu.major}{gpu.minor}", gpu.shared_memory_per_block_optin
    return DeviceFacts(arch, gpu.multi_processor_count, shared_bytes)
