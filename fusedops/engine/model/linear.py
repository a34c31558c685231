# mypy: disable-error-code="valid-type,attr-defined"
"""Linear layers: the one module of the model that knows how a weight is held."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.activation.ops import swiglu
from fusedops.gemm.ops import (
    QuantizedActivation,
    QuantizedWeight,
    gated_linear,
    norm_quantize,
    quantize_weight,
    quantized_linear,
    select_rows,
    swiglu_quantize,
    with_act_bits,
)
from fusedops.moe.ops import fused_moe
from fusedops.norm.ops import add_rms_norm, rms_norm
from fusedops.runtime.backends import runs_kernels
from fusedops.runtime.compat import onednn_linear, onednn_pack, onednn_supports, pytree
from fusedops.runtime.sizes import next_power_of_2

_ONEDNN_MAX_ROWS = 512  # enough to be within 5% of one large GEMM's speed
_GATED_MAX_ROWS = 64  # up to here reading the weights bounds a GEMM, and a launch counts

# The input of a linear layer. Only the layer that quantized it is given a quantized one.
Activation = Tensor | QuantizedActivation


class Linear(ABC):
    """A linear layer, which also runs the op before it so that it can fuse quantizing into that."""

    bias: Tensor | None

    @abstractmethod
    def __call__(self, x: Activation, out: Tensor | None = None) -> Tensor:
        """Return ``x @ weight.T + bias``, written into `out` where that costs nothing."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The weight's size in memory."""

    def float_weight(self) -> Tensor | None:
        """The weight as a plain tensor, or None if it is quantized. `repack` takes it back."""
        return None

    def repack(self, weight: Tensor) -> None:  # noqa: B027 (only a layer that packs has work)
        """Take on the values that were written into the result of `float_weight`."""

    def input_from_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Activation, Tensor]:
        """Return the RMSNorm of ``x + residual`` as this layer's input, and the new residual."""
        return float_norm(x, residual, weight, eps)

    def input_from_gate(self, gate_up: Tensor, activation: str) -> Activation:
        """Return the gated activation of `gate_up` as this layer's input."""
        return swiglu(gate_up, activation=activation)

    def gated(self, x: Activation, activation: str, consumer: "Linear") -> Activation:
        """Run this gate/up projection and its activation, and return the input for `consumer`."""
        return consumer.input_from_gate(self(x), activation)


@dataclass
class DenseLinear(Linear):
    """A float weight [N, K], or the experts' [E, N, K]."""

    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Activation, out: Tensor | None = None) -> Tensor:
        assert isinstance(x, Tensor)
        if out is None:
            return F.linear(x, self.weight, self.bias)
        if self.bias is None:
            return torch.mm(x, self.weight.T, out=out)
        return torch.addmm(self.bias, x, self.weight.T, out=out)

    def gated(self, x: Activation, activation: str, consumer: Linear) -> Activation:
        assert isinstance(x, Tensor)
        if len(x) <= _GATED_MAX_ROWS and _can_fuse_gate(self.weight):
            return gated_linear(x, self.weight, self.bias, activation)
        return super().gated(x, activation, consumer)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def float_weight(self) -> Tensor:
        return self.weight

    def state_dict(self) -> dict[str, Tensor]:
        return {"weight": self.weight} | ({} if self.bias is None else {"bias": self.bias})


class OneDnnLinear(Linear):
    """A float weight packed once for oneDNN, as inductor packs frozen weights.

    For a few tokens on CPU, `F.linear` leaves much of the memory bandwidth unused. oneDNN keeps
    over half a MiB for every shape that it meets, so M is held to 32 sizes.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed, self.bias, self._nbytes = onednn_pack(weight), bias, weight.nbytes

    def __call__(self, x: Activation, out: Tensor | None = None) -> Tensor:
        assert isinstance(x, Tensor)
        if len(x) > _ONEDNN_MAX_ROWS:
            return torch.cat([self(rows) for rows in x.split(_ONEDNN_MAX_ROWS)])
        step = max(next_power_of_2(len(x)) // 8, 1)  # four sizes between powers of two
        if padding := -len(x) % step:
            return self(F.pad(x, (0, 0, 0, padding)))[: len(x)]
        return onednn_linear(x, self._packed, self.bias)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def float_weight(self) -> Tensor:
        return self._packed.to_dense()

    def repack(self, weight: Tensor) -> None:
        self._packed = onednn_pack(weight)


@dataclass
class QuantizedLinear(Linear):
    """A quantized weight [N, K], or the experts' [E, N, K], and the bits of its activations."""

    weight: QuantizedWeight
    bias: Tensor | None
    act_bits: int

    def __call__(self, x: Activation, out: Tensor | None = None) -> Tensor:
        return quantized_linear(x, self.weight, self.bias, act_bits=self.act_bits)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    def requantized(self, floats: Tensor) -> "QuantizedLinear":
        """This layer with another weight, which is rounded as a float checkpoint's are."""
        return replace(self, weight=quantize_weight(floats, format=self.weight.format))

    def split(self, sizes: list[int]) -> list["QuantizedLinear"]:
        """Cut a layer with no bias along N, into parts that can share one GEMM again."""
        rows = torch.arange(sum(sizes)).split(sizes)
        return [replace(self, weight=select_rows(self.weight, each)) for each in rows]

    def copy_weight_from(self, other: "QuantizedLinear") -> None:
        leaves = (pytree.tree_leaves(layer.weight) for layer in (self, other))
        for own, new in zip(*leaves, strict=True):
            own.copy_(new)

    def state_dict(self) -> dict[str, Tensor]:
        return self.weight.state_dict() | ({} if self.bias is None else {"bias": self.bias})

    def input_from_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Activation, Tensor]:
        return norm_quantize(x, residual, weight, eps, self.weight, self.act_bits)

    def input_from_gate(self, gate_up: Tensor, activation: str) -> Activation:
        if activation != "silu":
            return super().input_from_gate(gate_up, activation)
        return swiglu_quantize(gate_up, self.weight, self.act_bits)


@dataclass
class SplitLinear(Linear):
    """Projections that share an input, but not a GEMM because they are quantized differently."""

    parts: list[Linear]

    def __call__(self, x: Activation, out: Tensor | None = None) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=-1)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


# The stacked weights of a layer's experts, which only `run_experts` multiplies.
ExpertLinear = DenseLinear | QuantizedLinear


def float_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the RMSNorm of ``x + residual``, and the new residual."""
    if residual is None:
        return rms_norm(x, weight, eps), x
    return add_rms_norm(x, residual, weight, eps)


def _can_fuse_gate(weight: Tensor) -> bool:
    return weight.itemsize == 2 and runs_kernels(weight.device)


def fastest_dense_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """Return a linear layer for a float weight, which is repacked if its device gains by that."""
    if weight.is_cpu and onednn_supports(weight.dtype) and not _can_fuse_gate(weight):
        return OneDnnLinear(weight, bias)
    return DenseLinear(weight, bias)


def run_experts(
    x: Tensor,
    gate_up: ExpertLinear,
    down: ExpertLinear,
    routing: tuple[Tensor, Tensor],
    activation: str,
    interleaved: bool,
) -> Tensor:
    """Run `fused_moe` with the weights and expert ids in `routing`."""
    return fused_moe(
        x, _marked(gate_up), _marked(down), *routing, activation=activation,
        gate_up_bias=gate_up.bias, down_bias=down.bias, interleaved=interleaved, act_bits=None,
    )  # fmt: skip


def _marked(linear: ExpertLinear) -> Tensor | QuantizedWeight:
    """The weight, marked with its activations' bits, in which the two projections may differ."""
    if isinstance(linear, DenseLinear) or linear.weight.act_bits == linear.act_bits:
        return linear.weight
    return with_act_bits(linear.weight, linear.act_bits)
