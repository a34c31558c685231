"""Programmatic dependent launch (PDL): a kernel is set up while the one before it still runs.

It can help decode, which is a run of short kernels. The tuner finds out, once for each card.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.launch import device_facts
from fusedops.runtime.tuning import Tunable

_MAX_TOKENS = 256


@dataclass(frozen=True)
class PdlConfig:
    use_pdl: bool


def _alternatives(facts: DeviceFacts) -> Iterator[PdlConfig]:
    if facts.is_nvidia and facts.capability >= 90:
        yield PdlConfig(True)


pdl_config = Tunable(
    "decode_chain",
    lambda facts: PdlConfig(False),
    _alternatives,
    stored_as={"use_pdl": "dependent_launch"},
)


def pdl_options(tensor: Tensor, num_tokens: int) -> dict[str, bool]:
    """Launch options for a kernel that begins with `pdl_wait(USE_PDL)`."""
    if num_tokens <= _MAX_TOKENS and pdl_config(device_facts(tensor)).use_pdl:
        return {"USE_PDL": True, "launch_pdl": True}
    return {"USE_PDL": False}
