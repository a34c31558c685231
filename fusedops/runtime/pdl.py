"""Programmatic dependent launch (PDL): a kernel is set up while the one before it still runs.

Decode is a run of short kernels, so there it is on wherever the card has it. A kernel may start
once the one before it has triggered, and sees earlier kernels' writes only after its own wait.

By default our kernels wait and then trigger, so whatever came before one of them is complete when
the next kernel starts. A GEMM may therefore load its weights before its wait in two cases only: its
own op has just launched another kernel, or it runs inside `constant_weights`. Elsewhere it can't
know what came before it, and only prefetches them into L2, which is always safe.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor

from fusedops.runtime import compat
from fusedops.runtime.backends import runs_kernels
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.sizes import next_power_of_2
from fusedops.runtime.tuning import Tunable

# The values of a kernel's USE_PDL. It triggers the next kernel after its wait, or before it.
NO_PDL, LATE_TRIGGER, EARLY_TRIGGER = 0, 1, 2

_MAX_TOKENS = 256
_CACHE_LINE = 128
# About what an H100 reads during a norm, and a quarter of its L2.
_PREFETCH_BYTES = 12 * 2**20

_fenced_stream = ContextVar[tuple[int, int] | None]("fusedops_fenced_stream", default=None)


@dataclass(frozen=True)
class PdlConfig:
    use_pdl: bool


def _rule(facts: DeviceFacts) -> PdlConfig:
    return PdlConfig(facts.is_nvidia and facts.capability >= 90)


def _alternatives(facts: DeviceFacts) -> Iterator[PdlConfig]:
    yield PdlConfig(False)


pdl_config = Tunable("decode_chain", _rule, _alternatives)


def pdl_options(tensor: Tensor, num_tokens: int, may_trigger_early: bool = True) -> dict[str, int]:
    """Launch options for a kernel that begins with `pdl_wait(USE_PDL)`."""
    if num_tokens > _MAX_TOKENS or not pdl_config(device_facts(tensor)).use_pdl:
        return {"USE_PDL": NO_PDL}
    is_early = may_trigger_early and has_constant_weights(tensor)
    return {"USE_PDL": EARLY_TRIGGER if is_early else LATE_TRIGGER, "launch_pdl": True}


@contextlib.contextmanager
def constant_weights(like: Tensor) -> Iterator[None]:
    """For a block that makes and writes no weight, such as a model's forward pass in the engine.

    It begins with an ordinary launch, which starts only once all earlier work on the stream is
    complete, and which a graph captures with the rest. However far ahead the block's kernels then
    start, none starts before that. So on this stream they trigger early and load weights early.
    """
    facts = device_facts(like)
    launches = facts.runs_ptx and (like.is_meta or runs_kernels(like.device))
    if not (launches and pdl_config(facts).use_pdl):
        yield
        return
    from fusedops.runtime.fence import fence_kernel  # fusedops imports without Triton

    launch(fence_kernel, (1,), like, num_warps=1)
    token = _fenced_stream.set(_stream_of(like))
    try:
        yield
    finally:
        _fenced_stream.reset(token)


def has_constant_weights(tensor: Tensor) -> bool:
    """Whether a launch on `tensor`'s GPU follows the fence of an open `constant_weights`."""
    fenced = _fenced_stream.get()
    return fenced is not None and fenced == _stream_of(tensor)


def _stream_of(tensor: Tensor) -> tuple[int, int]:
    gpu = tensor.get_device()
    return gpu, compat.current_raw_stream(gpu) if tensor.is_cuda else 0


def lines_to_prefetch(num_rows: int, row_bytes: int) -> int:
    """How many cache lines at the start of each row of weights `prefetch_rows` should take."""
    lines = min(row_bytes, _PREFETCH_BYTES // max(num_rows, 1)) // _CACHE_LINE
    return next_power_of_2(lines + 1) // 2
