"""How the fused LM head may be sharded, for DTensor."""

from collections.abc import Iterator

from torch import Tensor

from fusedops.loss.call import LossCall, Needs, Stats
from fusedops.runtime.sharding import PARTIAL, Placement, Sharding


def _stats_cut_along(dim: int, call: LossCall) -> list[Placement]:
    return [dim, dim, dim if call.with_entropy else None, dim if call.with_mean_logit else None]


def linear_log_softmax(
    mesh_size: int, x: Tensor, weight: Tensor, call: LossCall
) -> Iterator[Sharding]:
    for dim in range(x.ndim - 1):
        yield Sharding({"x": dim, "targets": dim}, _stats_cut_along(dim, call))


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
        results: list[Placement] = [dim, PARTIAL, PARTIAL]
        pairs = zip(results, needs, strict=True)
        yield Sharding(args, [result if is_needed else None for result, is_needed in pairs])
