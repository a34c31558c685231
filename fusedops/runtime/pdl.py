"""Programmatic dependent launch (PDL): a kernel is set up while the one before it still runs.

Decode is a run of short kernels, so there it is on wherever the card has it. A GEMM uses the time
before its wait to prefetch weights into L2.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.launch import device_facts
from fusedops.runtime.sizes import next_power_of_2
from fusedops.runtime.tuning import Tunable

_MAX_TOKENS = 256
_CACHE_LINE = 128
# About what an H100 reads during a norm, and a quarter of its L2.
_PREFETCH_BYTES = 12 * 2**20


@dataclass(frozen=True)
class PdlConfig:
    use_pdl: bool


def _rule(facts: DeviceFacts) -> PdlConfig:
    return PdlConfig(facts.is_nvidia and facts.capability >= 90)


def _alternatives(facts: DeviceFacts) -> Iterator[PdlConfig]:
    yield PdlConfig(False)


pdl_config = Tunable("decode_chain", _rule, _alternatives)


def pdl_options(tensor: Tensor, num_tokens: int) -> dict[str, bool]:
    """Launch options for a kernel that begins with `pdl_wait(USE_PDL)`."""
    if num_tokens <= _MAX_TOKENS and pdl_config(device_facts(tensor)).use_pdl:
        return {"USE_PDL": True, "launch_pdl": True}
    return {"USE_PDL": False}


def lines_to_prefetch(num_rows: int, row_bytes: int) -> int:
    """How many cache lines at the start of each row of weights `prefetch_rows` should take."""
    lines = min(row_bytes, _PREFETCH_BYTES // max(num_rows, 1)) // _CACHE_LINE
    return next_power_of_2(lines + 1) // 2
