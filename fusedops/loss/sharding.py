"""How the fused LM head may be sharded, for DTensor."""

from collections.abc import Iterator

from torch import Tensor

from fusedops.loss.call import LossAndGrads, LossCall, LossTerms, Needs, Stats
from fusedops.runtime.sharding import PARTIAL, Placement, Sharding


def _stats_cut_along(dim: int, call: LossCall) -> list[Placement]:
    return [dim, dim, dim if call.with_entropy else None, dim if call.with_mean_logit else None]


def _grads_cut_along(dim: int, needs: Needs) -> list[Placement]:
    grads: list[Placement] = [dim, PARTIAL, PARTIAL]
    return [grad if is_needed else None for grad, is_needed in zip(grads, needs, strict=True)]


def linear_log_softmax(
    mesh_size: int, x: Tensor, weight: Tensor, call: LossCall
) -> Iterator[Sharding]:
    for dim in range(x.ndim - 1):
        yield Sharding(
            {"x": dim, "targets": dim},
            [*_stats_cut_along(dim, call), dim if call.with_top1 else None],
        )


def linear_log_softmax_backward(
    mesh_size: int,
    x: Tensor,
    weight: Tensor,
    call: LossCall,
    stats: Stats,
    grads: Stats,
    needs: Needs,
) -> Iterator[Sharding]:
    for dim in range(x.ndim - 1):
        args: dict[str, Placement] = {"x": dim, "targets": dim}
        for field, placement in zip(Stats._fields, _stats_cut_along(dim, call), strict=True):
            args[f"stats_{field}"] = args[f"grads_{field}"] = placement
        yield Sharding(args, _grads_cut_along(dim, needs))


def linear_cross_entropy(
    mesh_size: int,
    x: Tensor,
    weight: Tensor,
    call: LossCall,
    terms: LossTerms,
    needs: Needs,
    defers_weight: bool,
) -> Iterator[Sharding]:
    for dim in range(0 if defers_weight else x.ndim - 1):
        results: list[Placement] = [PARTIAL, *_grads_cut_along(dim, needs), None, None, None]
        yield Sharding({"x": dim, "targets": dim}, results)


def linear_cross_entropy_backward(
    mesh_size: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    saved: LossAndGrads,
    factor: Tensor,
    needs: Needs,
) -> Iterator[Sharding]:
    for dim in range(x.ndim - 1):
        grads = _grads_cut_along(dim, needs)
        sums = dict(zip(("x_sums", "weight_sums", "bias_sums"), grads, strict=True))
        yield Sharding({"x": dim, "loss": PARTIAL, **sums}, grads)
