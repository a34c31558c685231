"""Programmatic dependent launch: a short kernel is set up while the one before it still runs.

Decode is a chain of such kernels. Whether it gains is the tuner's to find, once for each card.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.launch import device_facts
from fusedops.runtime.tuning import Tunable

_MOST_TOKENS = 256
_CHAINED, _UNCHAINED = {"CHAINED": True, "launch_pdl": True}, {"CHAINED": False}


@dataclass(frozen=True)
class ChainConfig:
    dependent_launch: bool


def _alternatives(facts: DeviceFacts) -> Iterator[ChainConfig]:
    if facts.is_nvidia and facts.capability >= 90:
        yield ChainConfig(True)


chain_config = Tunable("decode_chain", lambda facts: ChainConfig(False), _alternatives)


def chain_options(tensor: Tensor, num_tokens: int) -> dict[str, bool]:
    """For a kernel that begins with `join_chain(CHAINED)`."""
    is_short = num_tokens <= _MOST_TOKENS
    return (
        _CHAINED if is_short and chain_config(device_facts(tensor)).dependent_launch else _UNCHAINED
    )
