"""What the rules for tile sizes need to know about a GPU."""

import functools
from typing import Any, NamedTuple

import torch

KIB = 1024
GRID_LIMITS = (2**31 - 1, 65535, 65535)


class DeviceFacts(NamedTuple):
    name: str
    arch: str
    num_sms: int
    shared_bytes: int  # the most that one program may use

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def runs_ptx(self) -> bool:
        """Whether kernels may hold inline PTX."""
        return self.is_nvidia and self.name != INTERPRETER.name

    @property
    def capability(self) -> int:
        """An NVIDIA card's compute capability, such as 90 for sm_90."""
        return int(self.arch.removeprefix("sm_"))

    @property
    def has_wgmma(self) -> bool:
        """Whether tensor cores read tiles from shared memory, leaving registers for the acc."""
        return self.arch == "sm_90"

    @property
    def has_tensor_memory(self) -> bool:
        """Whether tensor cores keep accumulators in tensor memory, as on data-centre Blackwell."""
        return self.is_nvidia and self.capability // 10 in (10, 11)

    @property
    def uses_mma_sync(self) -> bool:
        """Whether tensor cores read tiles from registers, as on Ampere, Ada and the RTX 50s."""
        return self.is_nvidia and not (self.has_wgmma or self.has_tensor_memory)

    @property
    def has_e4m3(self) -> bool:
        return not self.is_nvidia or self.capability >= 89

    def check_supports(self, name: str, dtype: torch.dtype) -> None:
        if dtype == torch.float8_e4m3fn and not self.has_e4m3:
            raise TypeError(
                f"{name} has dtype {dtype}, which {self.arch} can't convert: use torch.float8_e5m2"
            )

    def stages_that_fit(self, stage_bytes: int, wanted: int, reserved_bytes: int = 0) -> int:
        """The deepest pipeline, up to `wanted`, whose buffers fit in shared memory."""
        if not self.is_nvidia:
            wanted = min(wanted, 2)  # AMD's pipeliner stages through registers
        buffers = (self.shared_bytes - reserved_bytes) // stage_bytes
        # mma.sync reads its operands from registers, so Triton gives the last stage no buffer.
        return max(1, min(wanted, buffers + self.uses_mma_sync))


# One card to stand for each architecture when compiling without it.
KNOWN_DEVICES = {
    facts.arch: facts
    for facts in (
        DeviceFacts("NVIDIA A100-SXM4-80GB", "sm_80", 108, 163 * KIB),
        DeviceFacts("NVIDIA GeForce RTX 3090", "sm_86", 82, 99 * KIB),
        DeviceFacts("NVIDIA GeForce RTX 4090", "sm_89", 128, 99 * KIB),
        DeviceFacts("NVIDIA H100 80GB HBM3", "sm_90", 132, 227 * KIB),
        DeviceFacts("NVIDIA B200", "sm_100", 148, 227 * KIB),
        DeviceFacts("NVIDIA GeForce RTX 5090", "sm_120", 170, 99 * KIB),
        DeviceFacts("AMD Instinct MI300X", "gfx942", 304, 64 * KIB),
    )
}
# It proves the tiles that the rules choose for an H100.
INTERPRETER = KNOWN_DEVICES["sm_90"]._replace(name="interpreter")


def facts_of(device: torch.device) -> DeviceFacts:
    if device.type != "cuda":
        return INTERPRETER
    return query_gpu(gpu_index(device))


def gpu_index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@functools.cache
def query_gpu(index: int) -> DeviceFacts:
    gpu: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip is not None:
        arch, shared_bytes = gpu.gcnArchName.partition(":")[0], gpu.shared_memory_per_block
    else:
        arch, shared_bytes = f"sm_{gpu.major}{gpu.minor}", gpu.shared_memory_per_block_optin
    return DeviceFacts(gpu.name, arch, gpu.multi_processor_count, shared_bytes)
