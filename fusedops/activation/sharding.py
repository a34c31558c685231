"""How the gated activations may be sharded, for DTensor."""

from collections.abc import Iterator

from torch import Tensor

from fusedops.runtime.sharding import Sharding


def forward(
    mesh_size: int, gate: Tensor, up: Tensor | None, activation: str = "silu"
) -> Iterator[Sharding]:
    # A cut through a packed [..., 2I] would part the gates from their `up`.
    for dim in range(gate.ndim - (up is None)):
        yield Sharding({"gate": dim, "up": dim}, [dim])


def backward(
    mesh_size: int, grad_y: Tensor, gate: Tensor, up: Tensor | None, activation: str = "silu"
) -> Iterator[Sharding]:
    # The result is always packed.
    for dim in range(gate.ndim - 1):
        yield Sharding({"grad_y": dim, "gate": dim, "up": dim}, [dim])
