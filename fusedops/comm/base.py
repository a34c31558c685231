"""What all communicators do: agree on sizes, share memory, try their kernels, report failures."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch

from fusedops.comm.link import Link
from fusedops.comm.memory import NoPeerMemory, share_memory
from fusedops.comm.ranks import Ranks
from fusedops.runtime import compat
from fusedops.runtime.backends import has_triton
from fusedops.runtime.checks import FLOATS, check_range, check_types
from fusedops.runtime.readiness import gpu_supports_kernels, prepare_triton


class BaseCommunicator:
    def __init__(self, link: Link[Any]) -> None:
        self.rank, self.world_size = link.ranks.rank, link.ranks.size
        self.max_tokens, self.hidden = link.max_tokens, link.hidden
        self.dtype, self.device = link.dtype, link.device
        # Ops declare that they write this, so a compiler neither drops nor reorders them.
        self._order = torch.zeros(1, dtype=torch.int32, device=link.device)
        if link.device.type == "cuda":
            # Or inductor would capture no graph that writes it.
            compat.mark_static_address(self._order)
        self._link, self._name = link, link.name

    def check(self) -> None:
        """Wait for the device, and raise `RuntimeError` if a call has missed a rank.

        That call's results are NaN, and later calls raise: make a new communicator.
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


def agree_on_settings(
    ranks: Ranks,
    sizes: dict[str, tuple[Any, int]],
    dtype: Any,
    device: Any,
    timeout: Any,
    *,
    kind: str,
    **options: bool,
) -> torch.device:
    """Return the device, or raise on all ranks if one's settings are bad or unlike rank 0's.

    `sizes` holds each size and its largest value.
    """
    try:
        device = _checked_device(sizes, dtype, device, timeout)
    except (ValueError, TypeError) as error:
        ranks.first_complaint(str(error))
        raise
    if complaint := ranks.first_complaint(None):
        raise ValueError(complaint)
    values = {name: size for name, (size, _) in sizes.items()}
    settings = {"the communicator": kind, **values, "dtype": dtype, "device": device.type}
    _check_alike(ranks, settings | options)
    return device


def connect(
    link: Link[Any],
    nbytes: int,
    lay_out: Callable[[list[torch.Tensor], int], Any],
    trial: Callable[[], str | None],
) -> None:
    """Give `link` its regions, or else the obstacle. Between GPUs, `trial` must find no fault.

    `lay_out` takes what `share_memory` returns.
    """
    ranks, device = link.ranks, link.device
    try:
        link.regions = lay_out(*share_memory(ranks, nbytes, device))
    except NoPeerMemory as error:
        link.obstacle = str(error)
    is_between_gpus = device.type == "cuda" and ranks.size > 1 and has_triton()
    if link.regions is not None and is_between_gpus:
        link.obstacle = ranks.first_complaint(_gpu_obstacle(device)) or trial()
        if link.obstacle:
            link.regions = None
            link.failure.zero_()
            torch.cuda.synchronize(device)
            link.failure_on_host.zero_()


def _checked_device(
    sizes: dict[str, tuple[Any, int]], dtype: Any, device: Any, timeout: Any
) -> torch.device:
    for name, (size, most) in sizes.items():
        check_types({name: "int"}, [size])
        check_range(name, size, 1, most)
    check_types({"timeout": "float"}, [timeout])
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


def _gpu_obstacle(device: torch.device) -> str | None:
    if not gpu_supports_kernels(device.index):
        return "the GPU is older than the kernels need"
    try:
        prepare_triton(device.index)
    except RuntimeError as error:  # the reference backend can still use the collective
        return str(error)
    return None
