"""How RMSNorm may be sharded, for DTensor."""

from collections.abc import Iterator

from torch import Tensor

from fusedops.runtime.sharding import PARTIAL, Sharding


def rms_norm(mesh_size: int, x: Tensor, weight: Tensor, eps: float) -> Iterator[Sharding]:
    for dim in range(x.ndim - 1):
        yield Sharding({"x": dim}, [dim])


def add_rms_norm(
    mesh_size: int, x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> Iterator[Sharding]:
    for dim in range(x.ndim - 1):
        yield Sharding({"x": dim, "residual": dim}, [dim, dim])


def rms_norm_backward(
    mesh_size: int,
    grad_y: Tensor,
    grad_residual: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
) -> Iterator[Sharding]:
    for dim in range(x.ndim - 1):
        yield Sharding({"grad_y": dim, "grad_residual": dim, "x": dim}, [dim, PARTIAL])
