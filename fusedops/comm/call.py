"""The arguments of one AllReduce + RMSNorm call."""

from typing import NamedTuple

from torch import Tensor

from fusedops.comm.link import AllReduceLink
from fusedops.runtime.schema import MutableTensor


class AllReduceCall(NamedTuple):
    x: Tensor
    residual: Tensor
    weight: Tensor
    comm: MutableTensor  # declared as written, so that a compiler neither drops nor reorders calls
    name: str  # of the communicator's `AllReduceLink`
    eps: float
    algorithm: str
    is_sharded: bool  # each rank holds the residual of its own tokens alone

    @property
    def link(self) -> AllReduceLink:
        return AllReduceLink.named(self.name)

    @property
    def resolved_algorithm(self) -> str:
        link = self.link
        return link.resolve(self.algorithm, self.x.numel() // link.hidden, self.is_sharded)
