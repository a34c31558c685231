"""The arguments of one expert-parallel call."""

from typing import Any, NamedTuple

from fusedops.comm.link import signature_of
from fusedops.moe.call import MoeCall
from fusedops.moe.parallel.link import ExpertLink
from fusedops.runtime.schema import MutableTensor


class Exchange(NamedTuple):
    """How a call reaches the other ranks."""

    comm: MutableTensor  # declared as written, so that a compiler neither drops nor reorders calls
    name: str  # of the communicator's `ExpertLink`
    algorithm: str

    @property
    def link(self) -> ExpertLink:
        return ExpertLink.named(self.name)

    @property
    def is_fused(self) -> bool:
        return self.link.resolve(self.algorithm) == "fused"


def layer_signature(w_down: Any, call: MoeCall) -> int:
    """A hash of what the ranks must agree on in a call. Their numbers of tokens may differ."""
    return signature_of((tuple(w_down.shape), call.activation))
