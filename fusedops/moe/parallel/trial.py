"""Tries the fused kernel on the real interconnect, against the whole layer in plain PyTorch."""

from functools import partial

import torch
from torch import Tensor

from fusedops.comm.trial import ROUNDS, first_fault
from fusedops.moe import reference
from fusedops.moe.call import MoeCall
from fusedops.moe.parallel.link import ExpertLink

_EXPERTS_PER_RANK, _WIDTH, _MAX_TOKENS = 2, 128, 128
# A share of a row's largest value. A stale or missing assignment is off by far more.
_TOLERANCE = 2**-5


def kernel_fault(link: ExpertLink) -> str | None:
    """Why the fused kernel can't be used, or None. All ranks call it, and get the same answer."""
    return first_fault(link, (partial(_complaint, link, seed) for seed in range(ROUNDS)))


def _complaint(link: ExpertLink, seed: int) -> str | None:
    from fusedops.moe.parallel.kernels.layer import launch_fused

    rank, device, hidden = link.ranks.rank, link.device, link.hidden
    num_experts = _EXPERTS_PER_RANK * link.ranks.size
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int, std: float = 1.0) -> Tensor:
        values = torch.empty(shape, dtype=link.dtype, device=device)
        return values.normal_(std=std, generator=generator)

    # Every rank draws all the experts, and then tokens of its own.
    w_gate_up = normal(num_experts, 2 * _WIDTH, hidden, std=hidden**-0.5)
    w_down = normal(num_experts, hidden, _WIDTH, std=_WIDTH**-0.5)
    generator.manual_seed(ROUNDS * (1 + rank) + seed)
    shape = min(link.max_tokens, _MAX_TOKENS), link.top_k
    ids = torch.randint(num_experts, shape, generator=generator, device=device, dtype=torch.int32)
    x, call = normal(len(ids), hidden), MoeCall(normal(*shape), None, None, ids, "silu", False)

    with torch.autocast(device.type, enabled=False):
        expected = reference.fused_moe(x, w_gate_up, w_down, call, False).y.float()
    own = slice(_EXPERTS_PER_RANK * rank, _EXPERTS_PER_RANK * (rank + 1))
    try:
        y = launch_fused(x, w_gate_up[own], w_down[own], call, link)
    except Exception as error:  # whatever stops the kernel here, all_to_all still works
        return f"the fused kernel could not run ({error})"
    sizes = expected.abs().amax(-1, keepdim=True)
    is_right = ((y - expected).abs() <= _TOLERANCE * sizes.clamp(min=sizes.mean())).all()
    return link.fault() or (None if is_right else "the fused kernel gave a wrong result")
