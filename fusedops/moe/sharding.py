"""How the MoE ops may be sharded, for DTensor."""

from collections.abc import Iterator

from torch import Tensor

from fusedops.moe.call import MoeCall, Router
from fusedops.runtime.sharding import PARTIAL, Sharding


def route(mesh_size: int, logits: Tensor, router: Router) -> Iterator[Sharding]:
    yield Sharding({"logits": 0}, [0, 0])


def route_backward(
    mesh_size: int,
    logits: Tensor,
    ids: Tensor,
    grad_weights: Tensor,
    scoring: str,
    renormalize: bool,
    scale: float,
) -> Iterator[Sharding]:
    yield Sharding({"logits": 0, "ids": 0, "grad_weights": 0}, [0])


def grouped_gemm(mesh_size: int, x: Tensor, w: Tensor, offsets: Tensor) -> Iterator[Sharding]:
    yield Sharding({"w": 1}, [1])  # column-parallel
    yield Sharding({"x": 1, "w": 2}, [PARTIAL])  # row-parallel


def grouped_weight_grad(
    mesh_size: int, grad_y: Tensor, x: Tensor, offsets: Tensor
) -> Iterator[Sharding]:
    yield Sharding({"grad_y": 1}, [1])
    yield Sharding({"x": 1}, [2])


def fused_moe(
    mesh_size: int, x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, for_backward: bool
) -> Iterator[Sharding]:
    # Each rank sorts its own assignments, and no placement describes that order to backward.
    if not for_backward:
        yield Sharding({"x": 0, "weights": 0, "ids": 0}, [0, None, None, None, None])
