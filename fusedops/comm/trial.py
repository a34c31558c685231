"""Tries the peer kernels on the real interconnect, against an algorithm that is trusted."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fusedops.comm.call import AllReduceCall
from fusedops.comm.link import AllReduceLink, Link, share_of
from fusedops.comm.reference import collective_then_norm

ROUNDS = 3  # the third reuses the first's buffer, where a stale read would show
_TIMEOUT = 60.0  # ranks compile at their own pace


def first_fault(link: Link[Any], attempts: Iterable[Callable[[], str | None]]) -> str | None:
    """The first complaint of an attempt on any rank. All ranks call it, and get the same answer."""
    timeout, link.timeout = link.timeout, max(link.timeout, _TIMEOUT)
    try:
        return next(filter(None, (link.ranks.first_complaint(each()) for each in attempts)), None)
    finally:
        link.timeout = timeout


def kernel_fault(link: AllReduceLink, algorithms: Sequence[str], trusted: str) -> str | None:
    """Why these AllReduce algorithms can't be used, or None."""
    attempts = (
        partial(_complaint, link, algorithm, trusted, is_sharded, seed)
        for algorithm, is_sharded, seed in product(algorithms, (False, True), range(ROUNDS))
        if not (is_sharded and algorithm == "one_shot")
    )
    return first_fault(link, attempts)


def _complaint(
    link: AllReduceLink, algorithm: str, trusted: str, is_sharded: bool, seed: int
) -> str | None:
    from fusedops.comm.kernels.exchange import all_reduce_rms_norm

    def run(algorithm: str) -> tuple[Tensor, Tensor]:
        call = AllReduceCall(x, residual, weight, x, link.name, 1e-6, algorithm, is_sharded)
        return (collective_then_norm if algorithm == "collective" else all_reduce_rms_norm)(call)

    rank, size = link.ranks.rank, link.ranks.size
    tokens = min(link.max_tokens, 2 * link.max_programs * size + 1)

    def integers(seed: int) -> Tensor:
        """Small random integers, so that their sums are exact in any order and dtype."""
        generator = torch.Generator(link.device).manual_seed(seed)
        shape = (tokens, link.hidden)
        return torch.randint(-8, 9, shape, generator=generator, device=link.device).to(link.dtype)

    x, residual = integers(ROUNDS * (1 + rank) + seed), integers(seed)
    weight = residual[0] / 8
    if is_sharded:
        residual = residual[share_of(tokens, rank, size)]
    expected_y, expected_sum = run(trusted)
    try:
        y, total = run(algorithm)
    except Exception as error:  # whatever stops a kernel here, the collective still works
        return f"{algorithm} could not run ({error})"
    is_right = torch.equal(total, expected_sum) and torch.allclose(y, expected_y, 2**-7, 1e-6)
    return link.fault() or (None if is_right else f"{algorithm} disagreed with {trusted}")
