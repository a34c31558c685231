"""The interface of a quantized weight format. To add a format, subclass `WeightFormat`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.runtime.devices import DeviceFacts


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
    # Under act-order, int32 [columns] or [E, columns]: the feature in each column, or -1 for none.
    order: Tensor | None = None
    input_scale: Tensor | None = None  # [1], the activations' calibrated scale

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.row_scales.shape, self.in_features))

    def expert(self, index: int | Tensor) -> "PackedWeight":
        return self._replace(
            codes=self.codes[index],
            row_scales=self.row_scales[index],
            group_scales=self.group_scales[index],
            order=None if self.order is None else self.order[index],
        )


class PackedInput(NamedTuple):
    """Activations [..., K], quantized for one format's GEMM."""

    values: Tensor
    row_scales: Tensor  # [...]
    group_scales: Tensor  # [..., groups], with no groups if `values` includes them


INT8_LOOP = "int8"  # `kernels.mainloop`. The other loops' names are in float_configs.py.
NOTHING_TO_QUANTIZE: tuple[Any, Any, Any] = (None, None, None)


class GroupedOperands(NamedTuple):
    """What the MoE kernels pass to a quantized main loop, and its tile sizes."""

    x: Any
    w: Any
    padded_k: int
    group_size: int
    loop: str
    config: Any  # a `GemmConfig` or a `FloatConfig`
    # If the GEMM's own programs must fill `x`: the floats, their smoothing, and how to quantize.
    to_quantize: tuple[Any, Any, Any]


class WeightFormat(ABC):
    """All that depends on how a weight is quantized. It holds no tensors."""

    name: str
    family: str  # its name to users, which variants of one format share
    act_bits: tuple[int, ...]  # the activation widths that it takes, the usual one first
    scales_row_dim = -1  # where N is in `group_scales`

    def has_tensor_cores(self, facts: DeviceFacts) -> bool:
        """Whether the card multiplies its quantized activations without widening them."""
        return False

    @abstractmethod
    def dequantize(self, w: PackedWeight) -> Tensor:
        """The fp32 weight that the codes stand for."""

    def shard(self, w: PackedWeight, dim: int, rank: int, world_size: int) -> PackedWeight:
        """One of `world_size` equal slices along `dim`, which is not negative."""
        size, rest = divmod(w.shape[dim], world_size)
        if rest:
            raise ValueError(
                f"world_size is {world_size}, which doesn't cut {w.shape[dim]} into equal parts"
            )
        if dim == len(w.shape) - 1 and world_size > 1:
            return self.slice_features(w, rank * size, size)
        if world_size == 1:
            return w
        indices = torch.arange(rank * size, (rank + 1) * size, device=w.codes.device)
        return self.select_rows(w, indices) if dim == len(w.shape) - 2 else w.expert(indices)

    @abstractmethod
    def slice_features(self, w: PackedWeight, start: int, size: int) -> PackedWeight:
        """`size` features of K from `start`, which is a multiple of `size`."""

    def select_rows(self, w: PackedWeight, rows: Tensor) -> PackedWeight:
        rows = rows.to(w.codes.device)
        return w._replace(
            codes=w.codes.index_select(-2, rows),
            row_scales=w.row_scales.index_select(-1, rows),
            group_scales=w.group_scales.index_select(self.scales_row_dim, rows),
        )

    def share_columns(self, parts: Sequence[PackedWeight]) -> bool:
        """Whether these weights, of one K, have the same groups and act-order."""
        first = parts[0].order
        return all(
            w.group_size == parts[0].group_size
            and (w.order is first if w.order is None or first is None else w.order.equal(first))
            for w in parts
        )

    def concatenate(self, parts: Sequence[PackedWeight]) -> PackedWeight:
        return parts[0]._replace(
            codes=torch.cat([w.codes for w in parts], -2),
            row_scales=torch.cat([w.row_scales for w in parts], -1),
            group_scales=torch.cat([w.group_scales for w in parts], self.scales_row_dim),
            input_scale=_largest_input_scale(parts),
        )

    def stack(self, experts: Sequence[PackedWeight]) -> PackedWeight:
        orders = [w.order for w in experts if w.order is not None]
        return experts[0]._replace(
            codes=torch.stack([w.codes for w in experts]),
            row_scales=torch.stack([w.row_scales for w in experts]),
            group_scales=torch.stack([w.group_scales for w in experts]),
            order=torch.stack(orders) if orders else None,
            input_scale=_largest_input_scale(experts),
        )

    @abstractmethod
    def quantize_input(self, x: Tensor, w: PackedWeight, act_bits: int) -> PackedInput: ...

    def dequantize_input(
        self, x: PackedInput, smoothing: Tensor | None, in_features: int, rotation: int
    ) -> Tensor:
        raise NotImplementedError(f"{self.family} takes no quantized activations")

    def round_input(
        self, x: Tensor, group_size: int | None, input_scale: Tensor | None
    ) -> PackedInput:
        """The reference of the op behind `quantize_input`, where activations are narrow floats."""
        raise NotImplementedError(f"{self.family} takes no FP4 or FP8 activations")

    def empty_input(self, x: Tensor, group_size: int | None) -> PackedInput:
        """Allocate `round_input`'s result."""
        raise NotImplementedError(f"{self.family} takes no FP4 or FP8 activations")

    @abstractmethod
    def linear(
        self,
        x: PackedInput,
        w: PackedWeight,
        bias: Tensor | None,
        act_bits: int,
        dtype: torch.dtype,
        source: Tensor | None,
    ) -> Tensor:
        """x @ w.T + bias in `dtype`. The gradient goes straight through to `source`."""

    def quantize_linear(
        self, x: Tensor, w: PackedWeight, bias: Tensor | None, act_bits: int
    ) -> Tensor:
        """`quantize_input` and `linear`, fused if the format can. The gradient goes to `x`."""
        return self.linear(
            self.quantize_input(x.detach(), w, act_bits), w, bias, act_bits, x.dtype, x
        )

    @abstractmethod
    def grouped(
        self, x: Tensor, w: PackedWeight, act_bits: int, max_rows: int, fuses_quantizer: bool
    ) -> GroupedOperands:
        """Quantize `x` for a grouped GEMM whose tiles have up to `max_rows` rows.

        It runs inside an op's launcher, so it launches its kernels directly. With
        `fuses_quantizer`, it may leave the work to the GEMM's own programs.
        """

    def norm_quantize(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor,
        eps: float,
        w: PackedWeight,
        act_bits: int,
    ) -> tuple[PackedInput, Tensor] | None:
        """Add, RMSNorm and `quantize_input` in one launch, and the new residual; or None."""
        return None

    def swiglu_quantize(
        self, gate_up: Tensor, w: PackedWeight, act_bits: int
    ) -> PackedInput | None:
        """SwiGLU and `quantize_input` in one launch; or None if the format has no such kernel."""
        return None


def _largest_input_scale(weights: Sequence[PackedWeight]) -> Tensor | None:
    """The scale that clips none of their inputs. If one isn't calibrated, neither is the whole."""
    scales = [w.input_scale for w in weights if w.input_scale is not None]
    return torch.stack(scales).amax(0) if len(scales) == len(weights) else None


FORMATS: dict[str, WeightFormat] = {}
