"""`Communicator`: agrees on sizes, shares memory, and proves the kernels before it uses them."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from fusedops.comm.configs import MAX_PROGRAMS, MAX_TOKENS
from fusedops.comm.link import Link, link_named, share_of
from fusedops.comm.memory import NoPeerMemory, share_memory
from fusedops.comm.ranks import Ranks
from fusedops.comm.trial import kernel_fault
from fusedops.norm.ops import MAX_HIDDEN
from fusedops.runtime import compat
from fusedops.runtime.backends import has_triton
from fusedops.runtime.checks import FLOATS, check_range, check_types
from fusedops.runtime.devices import facts_of
from fusedops.runtime.readiness import gpu_supports_kernels, prepare_triton


class Communicator:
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
        self.rank, self.world_size = ranks.rank, ranks.size
        sizes = {"max_tokens": max_tokens, "hidden": hidden, "max_sms": max_sms}
        try:
            device = _checked_device(sizes, dtype, device, timeout)
        except (ValueError, TypeError) as error:
            ranks.first_complaint(str(error))
            raise
        if complaint := ranks.first_complaint(None):
            raise ValueError(complaint)
        max_tokens, hidden, max_sms = map(int, sizes.values())
        shared = {"dtype": dtype, "device": device.type, "multimem": bool(multimem)}
        _check_alike(ranks, sizes | shared)
        self.max_tokens, self.hidden, self.dtype, self.device = max_tokens, hidden, dtype, device

        # Programs wait for one another, so all must be resident at once.
        programs = min(max_sms, *ranks.exchange(facts_of(device).num_sms))
        with torch.inference_mode(False), torch.no_grad():
            link = Link(ranks, max_tokens, hidden, dtype, device, float(timeout), programs)
            # Ops declare that they write this, so a compiler neither drops nor reorders them.
            self._order = torch.zeros(1, dtype=torch.int32, device=device)
            if device.type == "cuda":
                # Or inductor would capture no graph that writes it.
                compat.mark_static_address(self._order)
            _connect(link, multimem)
        self._link, self._name = link, link.name

    def buffer(self, tokens: int) -> Tensor:
        """[tokens, hidden] for the preceding GEMM to write into, as in ``torch.mm(a, b,
        out=comm.buffer(T))``. Given as ``x``, it saves two-shot a copy.

        It is the same memory each time, and any call may overwrite it. Under torch.compile, which
        places tensors itself, it is an ordinary one.
        """
        check_range("tokens", tokens, 0, self.max_tokens)
        regions = None if torch.compiler.is_compiling() else link_named(self._name).regions
        if regions is None:
            return torch.empty(tokens, self.hidden, dtype=self.dtype, device=self.device)
        rows = regions.inputs[self.rank][: tokens * self.hidden].view(tokens, self.hidden)
        return rows.detach()  # or a gradient's history would stay with the memory

    def own_tokens(self, tokens: int) -> slice:
        """Those of ``tokens`` whose residual this rank keeps under ``sharded_residual``."""
        return share_of(tokens, self.rank, self.world_size)

    def check(self) -> None:
        """Wait for the device, and raise `RuntimeError` if a call has missed a rank.

        After that every result is NaN: make a new communicator.
        """
        if fault := self._link.fault():
            raise RuntimeError(f"on rank {self.rank}: {fault}")

    def close(self) -> None:
        """Free the buffers. A peer that is still reading keeps its own mapping of them."""
        if self.device.type == "cuda" and self._link.regions is not None:
            torch.cuda.synchronize(self.device)
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def link_of(comm: Communicator) -> Link:
    """The state behind a communicator, for the rest of this package."""
    return comm._link


def _checked_device(sizes: dict[str, Any], dtype: Any, device: Any, timeout: Any) -> torch.device:
    check_types(dict.fromkeys(sizes, "int") | {"timeout": "float"}, [*sizes.values(), timeout])
    for name, most in zip(sizes, (MAX_TOKENS, MAX_HIDDEN, MAX_PROGRAMS), strict=True):
        check_range(name, sizes[name], 1, most)
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}, expected one of {', '.join(map(str, FLOATS))}")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout is {timeout}, expected a finite number above 0")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device is {device!r}, which torch can't use: {error}") from None


def _check_alike(ranks: Ranks, settings: dict[str, Any]) -> None:
    first, *others = ranks.exchange({name: str(value) for name, value in settings.items()})
    for rank, other in enumerate(others, 1):
        for name in first:
            if other[name] != first[name]:
                raise ValueError(
                    f"{name} is {other[name]} on rank {rank}, expected rank 0's {first[name]}"
                )


def _connect(link: Link, wants_multimem: bool) -> None:
    ranks, device = link.ranks, link.device
    try:
        link.regions = share_memory(ranks, link.max_tokens * link.hidden, link.dtype, device)
    except NoPeerMemory as error:
        link.obstacle = str(error)
    is_between_gpus = device.type == "cuda" and ranks.size > 1 and has_triton()
    if link.regions is not None and is_between_gpus:
        link.obstacle = ranks.first_complaint(_gpu_obstacle(device)) or kernel_fault(
            link, ("one_shot", "two_shot"), "collective"
        )
        if link.obstacle:
            link.regions = None
            link.failure.zero_()
    if wants_multimem:
        obstacle = ranks.first_complaint(link.obstacle or _multimem_obstacle(link))
        if obstacle := obstacle or kernel_fault(link, ("multimem",), "two_shot"):
            raise ValueError(f"multimem is True, and can't be used: {obstacle}")
        link.has_multimem = True


def _gpu_obstacle(device: torch.device) -> str | None:
    if not gpu_supports_kernels(device.index):
        return "the GPU is older than the kernels need"
    prepare_triton(device.index)
    return None


def _multimem_obstacle(link: Link) -> str | None:
    if link.regions is None or link.regions.multicast is None:
        return "it needs several GPUs, Hopper or later, on an NVSwitch"
    if link.hidden * link.dtype.itemsize % 16:
        return f"hidden is {link.hidden}, and a row must be a multiple of 16 bytes"
    return None
