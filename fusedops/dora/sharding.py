"""How DoRA's ops may be sharded, for DTensor."""

from collections.abc import Iterator

from torch import Tensor

from fusedops.dora.call import ComposeCall
from fusedops.runtime.sharding import PARTIAL, Placement, Sharding


def dora_norm(
    mesh_size: int, lora_a: Tensor, lora_b: Tensor, weight: Tensor, scaling: float
) -> Iterator[Sharding]:
    yield Sharding({"lora_b": 0, "weight": 0}, [0])


def _cut(call: ComposeCall, dim: int) -> dict[str, Placement]:
    rows: dict[str, Placement] = dict.fromkeys(("grad_y", "base", "lora", "dropped_base"), dim)
    is_last = dim == call.base.ndim - 1
    return rows | dict.fromkeys(("magnitude", "norm", "bias"), 0 if is_last else None)


def dora_compose(mesh_size: int, call: ComposeCall) -> Iterator[Sharding]:
    for dim in range(call.base.ndim):
        yield Sharding(_cut(call, dim), [dim])


def dora_compose_backward(mesh_size: int, grad_y: Tensor, call: ComposeCall) -> Iterator[Sharding]:
    for dim in range(call.base.ndim):
        sums: Placement = 0 if dim == call.base.ndim - 1 else PARTIAL
        dropped = None if call.dropped_base is None else dim
        yield Sharding(_cut(call, dim), [dim, dropped, sums, None if call.bias is None else sums])
