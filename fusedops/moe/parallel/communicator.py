"""`ExpertCommunicator`: the peer memory through which tokens reach their experts and return."""

from typing import Any

import torch

from fusedops.comm.base import BaseCommunicator, agree_on_settings, connect
from fusedops.comm.ranks import Ranks
from fusedops.moe.parallel.configs import MAX_TOKENS, MAX_TOP_K
from fusedops.moe.parallel.link import ExpertLink
from fusedops.moe.parallel.trial import kernel_fault
from fusedops.norm.ops import MAX_HIDDEN

_EVERY_SM = 2**16


class ExpertCommunicator(BaseCommunicator):
    """What `expert_parallel_moe` needs between the ranks of a group.

    Every rank makes it together, with the same arguments; otherwise all of them raise. They must
    then make the same calls in the same order, one at a time. One communicator serves every layer
    of a model. It shares ``max_tokens * hidden * (top_k + 1)`` values, whatever the number of
    experts.

    Args:
        group: a process group; the default one if None. Without any there is one rank.
        max_tokens: the most tokens that one rank brings to a call, up to 2 ** 20.
        hidden: their length, up to 65,536.
        top_k: the experts that each token chooses, up to 64.
        dtype: of the tokens. Under autocast, that is autocast's.
        device: this rank's.
        timeout: about how many seconds a call waits for a peer.
        max_sms: how many SMs the fused kernel may take; all of them if None.
    """

    _link: ExpertLink

    def __init__(
        self,
        group: Any = None,
        *,
        max_tokens: int,
        hidden: int,
        top_k: int,
        dtype: torch.dtype,
        device: torch.device | str | int,
        timeout: float = 60.0,
        max_sms: int | None = None,
    ) -> None:
        ranks, programs = Ranks(group), _EVERY_SM if max_sms is None else max_sms
        sizes = {
            "max_tokens": (max_tokens, MAX_TOKENS),
            "hidden": (hidden, MAX_HIDDEN),
            "top_k": (top_k, MAX_TOP_K),
            "max_sms": (programs, _EVERY_SM),
        }
        device = agree_on_settings(
            ranks, sizes, dtype, device, timeout, kind=ExpertCommunicator.__name__
        )
        self.top_k = int(top_k)
        with torch.inference_mode(False), torch.no_grad():
            link = ExpertLink(
                ranks, int(max_tokens), int(hidden), dtype, device, float(timeout), int(programs),
                top_k=self.top_k,
            )  # fmt: skip
            connect(
                link,
                link.peer_bytes,
                lambda memories, multicast: link.regions_of(memories),
                lambda: kernel_fault(link),
            )
            super().__init__(link)

    @property
    def can_fuse(self) -> bool:
        """Whether ``"fused"`` can run, and so whether calls can be captured in a CUDA graph.

        It is the same on every rank.
        """
        return self._link.regions is not None
