"""`Communicator`: agrees on sizes, shares memory, and proves the kernels before it uses them."""

from typing import Any

import torch
from torch import Tensor

from fusedops.comm.base import BaseCommunicator, agree_on_settings, connect
from fusedops.comm.configs import MAX_PROGRAMS, MAX_TOKENS
from fusedops.comm.link import AllReduceLink, share_of
from fusedops.comm.memory import bytes_needed, regions_of
from fusedops.comm.ranks import Ranks
from fusedops.comm.trial import kernel_fault
from fusedops.norm.ops import MAX_HIDDEN
from fusedops.runtime.checks import check_range
from fusedops.runtime.devices import facts_of


class Communicator(BaseCommunicator):
    """What `all_reduce_rms_norm` needs between the ranks of a group.

    Every rank makes it together, with the same arguments; otherwise all of them raise. They must
    then make the same calls in the same order, one at a time. It takes three times the memory of
    the largest ``x``.

    Args:
        group: a process group; the default one if None. Without any there is one rank.
        max_tokens: the most rows in a call, up to 2 ** 24.
        hidden: their length, up to 65,536.
        dtype: of the partial sums.
        device: this rank's.
        timeout: about how many seconds a call waits for a peer.
        max_sms: how many SMs the kernels may take, up to 128. The rest can compute meanwhile.
        multimem: allow ``algorithm="multimem"``, which reduces inside the NVSwitch of Hopper or
            later. It is checked against two-shot here, and raises if it can't run or is wrong.
    """

    _link: AllReduceLink

    def __init__(
        self,
        group: Any = None,
        *,
        max_tokens: int,
        hidden: int,
        dtype: torch.dtype,
        device: torch.device | str | int,
        timeout: float = 60.0,
        max_sms: int = 32,
        multimem: bool = False,
    ) -> None:
        ranks = Ranks(group)
        sizes = {
            "max_tokens": (max_tokens, MAX_TOKENS),
            "hidden": (hidden, MAX_HIDDEN),
            "max_sms": (max_sms, MAX_PROGRAMS),
        }
        device = agree_on_settings(
            ranks,
            sizes,
            dtype,
            device,
            timeout,
            kind=Communicator.__name__,
            multimem=bool(multimem),
        )
        # Programs wait for one another, so all must be resident at once.
        programs = min(int(max_sms), *ranks.exchange(facts_of(device).num_sms))
        with torch.inference_mode(False), torch.no_grad():
            link = AllReduceLink(
                ranks, int(max_tokens), int(hidden), dtype, device, float(timeout), programs
            )
            _connect(link, multimem)
            super().__init__(link)

    def buffer(self, tokens: int) -> Tensor:
        """[tokens, hidden] for the preceding GEMM to write into, as in ``torch.mm(a, b,
        out=comm.buffer(T))``. Given as ``x``, it saves two-shot a copy.

        It is the same memory each time, and any call may overwrite it. Under torch.compile, which
        places tensors itself, it is an ordinary one.
        """
        check_range("tokens", tokens, 0, self.max_tokens)
        regions = None if torch.compiler.is_compiling() else AllReduceLink.named(self._name).regions
        if regions is None:
            return torch.empty(tokens, self.hidden, dtype=self.dtype, device=self.device)
        rows = regions.inputs[self.rank][: tokens * self.hidden].view(tokens, self.hidden)
        return rows.detach()  # or a gradient's history would stay with the memory

    def own_tokens(self, tokens: int) -> slice:
        """Those of ``tokens`` whose residual this rank keeps under ``sharded_residual``."""
        return share_of(tokens, self.rank, self.world_size)


def link_of(comm: Communicator) -> AllReduceLink:
    """The state behind a communicator, for the rest of this package."""
    return comm._link


def _connect(link: AllReduceLink, wants_multimem: bool) -> None:
    connect(
        link,
        bytes_needed(link.max_tokens * link.hidden, link.dtype),
        lambda memories, multicast: regions_of(memories, link.dtype, multicast),
        lambda: kernel_fault(link, ("one_shot", "two_shot"), "collective"),
    )
    if wants_multimem:
        obstacle = link.ranks.first_complaint(link.obstacle or _multimem_obstacle(link))
        if obstacle := obstacle or kernel_fault(link, ("multimem",), "two_shot"):
            raise ValueError(f"multimem is True, and can't be used: {obstacle}")
        link.has_multimem = True


def _multimem_obstacle(link: AllReduceLink) -> str | None:
    if link.regions is None or link.regions.multicast is None:
        return "it needs several GPUs, Hopper or later, on an NVSwitch"
    if link.hidden * link.dtype.itemsize % 16:
        return f"hidden is {link.hidden}, and a row must be a multiple of 16 bytes"
    return None
