"""The engine's linear layers, one class for each way of holding a weight."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.gemm.ops import Int4Weight, QuantizedActivation, w4a4_linear


@dataclass
class DenseLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    @property
    def bytes_per_token(self) -> int:
        return self.weight.numel() * self.weight.element_size()


class OneDnnLinear(DenseLinear):
    """A weight packed once for oneDNN, as inductor packs frozen weights. For a few tokens on CPU,
    `F.linear` leaves much of the memory bandwidth unused.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, 1), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self.weight, self.bias, "none", [], "")


@dataclass
class QuantizedLinear:
    weight: Int4Weight
    bias: Tensor | None
    act_bits: int

    def __call__(self, x: Tensor | QuantizedActivation) -> Tensor:
        return w4a4_linear(x, self.weight, self.bias, act_bits=self.act_bits)

    @property
    def bytes_per_token(self) -> int:
        return self.weight.nbytes


@dataclass
class SplitLinear:
    """Projections that share an input, and can't share a weight because their scales differ."""

    parts: list[DenseLinear | QuantizedLinear]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=-1)

    @property
    def bytes_per_token(self) -> int:
        return sum(part.bytes_per_token for part in self.parts)


Linear = DenseLinear | QuantizedLinear | SplitLinear


def apply_into(linear: Linear, x: Tensor, target: Tensor | None) -> Tensor:
    """`linear(x)`, written into `target` where that costs nothing."""
    if target is None or type(linear) is not DenseLinear:
        return linear(x)
    if linear.bias is None:
        return torch.mm(x, linear.weight.T, out=target)
    return torch.addmm(linear.bias, x, linear.weight.T, out=target)


def dense_linear(weight: Tensor, bias: Tensor | None = None) -> DenseLinear:
    suits_onednn = (
        weight.is_cpu
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (
            weight.dtype == torch.float32
            or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
    )
    return OneDnnLinear(weight, bias) if suits_onednn else DenseLinear(weight, bias)
