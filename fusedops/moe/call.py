"""One expert layer's arguments, under their names. An op receives them flat, in this order."""

from typing import NamedTuple

from torch import Tensor

from fusedops.gemm.format import Rounding

SCHEMA = (
    "Tensor x, Tensor w_gate_up, Tensor w_down, Tensor weights, Tensor? gate_up_bias,"
    " Tensor? down_bias, Tensor ids, str activation, bool interleaved"
)
NUM_DIFFERENTIABLE = 6


class Layer(NamedTuple):
    x: Tensor
    w_gate_up: Tensor  # its codes, if it is quantized
    w_down: Tensor
    weights: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    ids: Tensor
    activation: str
    interleaved: bool


class SortedSlots(NamedTuple):
    """A slot is a (token, choice) pair, and a row its place once slots are sorted by expert."""

    offsets: Tensor  # [E], the row at which each expert ends
    slot_of_row: Tensor  # [T k], unset past the last offset
    row_of_slot: Tensor  # [T k], -1 for a skipped slot


class Int4Parts(NamedTuple):
    """What an `Int4Weight` holds beside its codes."""

    row_scales: Tensor
    group_scales: Tensor
    smoothing: Tensor | None
    group_size: int | None
    rotation: int

    def rounding(self, bits: int) -> Rounding:
        is_float = self.group_scales.is_floating_point()
        return Rounding(self.smoothing, self.group_size, self.rotation, is_float, bits)


def int4_schema(name: str) -> str:
    return (
        f"Tensor {name}_row_scales, Tensor {name}_group_scales, Tensor? {name}_smoothing,"
        f" int? {name}_group_size, int {name}_rotation"
    )


def is_transposed(w: Tensor) -> bool:
    """Its gradient should then lie the same way, or autograd would copy all of it."""
    return w.stride(1) == 1 and w.stride(2) != 1


def split_layer(args: tuple) -> tuple[Layer, tuple]:
    """For ops whose schemas go on after the layer's."""
    size = len(Layer._fields)
    return Layer(*args[:size]), args[size:]
