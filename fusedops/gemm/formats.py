"""The interface of a quantized weight format. To add a format, subclass `WeightFormat`."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor


class PackedWeight(NamedTuple):
    """A quantized weight [N, K] or [E, N, K] as ops take it. Its format lays out the tensors."""

    format: str  # a key of FORMATS
    codes: Tensor
    row_scales: Tensor  # [N] or [E, N]
    group_scales: Tensor
    smoothing: Tensor | None  # [K]; it multiplies the activations, and has divided the weight
    in_features: int  # K
    group_size: int | None  # None: one scale for the whole row
    rotation: int  # the size of a Hadamard block; 1 is no rotation

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.row_scales.shape, self.in_features))

    def expert(self, index: int) -> "PackedWeight":
        return self._replace(
            codes=self.codes[index],
            row_scales=self.row_scales[index],
            group_scales=self.group_scales[index],
        )


class PackedInput(NamedTuple):
    """Activations [..., K], quantized for one format's GEMM."""

    values: Tensor
    row_scales: Tensor  # [...]
    group_scales: Tensor  # [..., groups], with no groups if `values` includes them


class GroupedOperands(NamedTuple):
    """What the MoE kernels pass to `kernels.mainloop.quantized_mainloop`, and its tile sizes."""

    x: Any
    w: Any
    padded_k: int
    group_size: int
    config: Any  # a `GemmConfig`


class WeightFormat(ABC):
    """All that depends on how a weight is quantized. It holds no tensors."""

    name: str
    act_bits: tuple[int, ...]  # the activation widths that its GEMM takes

    @abstractmethod
    def dequantize(self, w: PackedWeight) -> Tensor:
        """The fp32 weight that the codes stand for."""

    @abstractmethod
    def shard(self, w: PackedWeight, dim: int, rank: int, world_size: int) -> PackedWeight:
        """One of `world_size` equal slices along `dim`, which is not negative."""

    @abstractmethod
    def quantize_input(self, x: Tensor, w: PackedWeight, act_bits: int) -> PackedInput: ...

    @abstractmethod
    def dequantize_input(
        self, x: PackedInput, smoothing: Tensor | None, in_features: int, rotation: int
    ) -> Tensor: ...

    @abstractmethod
    def linear(
        self,
        x: PackedInput,
        w: PackedWeight,
        bias: Tensor | None,
        dtype: torch.dtype,
        source: Tensor | None,
    ) -> Tensor:
        """x @ w.T + bias in `dtype`. The gradient goes straight through to `source`."""

    @abstractmethod
    def quantize_linear(
        self, x: Tensor, w: PackedWeight, bias: Tensor | None, act_bits: int
    ) -> Tensor:
        """`quantize_input` and `linear`, fused if the format can. The gradient goes to `x`."""

    @abstractmethod
    def grouped(self, x: Tensor, w: PackedWeight, act_bits: int, max_rows: int) -> GroupedOperands:
        """Quantize `x` for a grouped GEMM whose tiles have up to `max_rows` rows.

        It runs inside an op's launcher, so it launches its kernels directly.
        """

    @abstractmethod
    def norm_quantize(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor,
        eps: float,
        w: PackedWeight,
        act_bits: int,
    ) -> tuple[PackedInput, Tensor]:
        """Add, RMSNorm and `quantize_input`, fused if the format can. Also the new residual."""

    @abstractmethod
    def swiglu_quantize(self, gate_up: Tensor, w: PackedWeight, act_bits: int) -> PackedInput:
        """SwiGLU and `quantize_input`, fused if the format can."""


FORMATS: dict[str, WeightFormat] = {}
