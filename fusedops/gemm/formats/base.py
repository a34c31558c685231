"""What every weight format has in common. docs/development.md says how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

# The main loops. With 16-bit activations every format takes the first.
WEIGHT_ONLY = "weight-only"  # the weights are decoded to 16 bits
INT8_MMA, FP8_MMA, FP4_MMA = "int8", "fp8", "fp4"  # on the tensor cores for that type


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

    @property
    def bits(self) -> int:
        return FORMATS[self.format].bits

    @property
    def mainloop(self) -> str:
        return FORMATS[self.format].mainloop

    @property
    def columns(self) -> int:
        """K as the main loop sees it, with its padding."""
        return 32 * self.codes.shape[-1] // self.bits

    def dequantize(self) -> Tensor:
        return FORMATS[self.format].dequantize(self)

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


@dataclass(frozen=True, kw_only=True)
class WeightFormat(ABC):
    """A format's constants, and its meaning in plain PyTorch. It holds no tensors."""

    name: str  # state dicts store it, so it never changes
    family: str  # its name to users, which variants of one format share
    group_sizes: tuple[int, ...]  # that its kernels take, the largest first
    bits: int = 4  # of a code in memory
    act_bits: tuple[int, ...] = (16,)  # the activation widths that it takes, the usual one first
    mainloop: str = WEIGHT_ONLY  # for activations of fewer than 16 bits
    scales_row_dim: int = -1  # where N is in `group_scales`
    # Whether a code times its group's scale is exact in 16 bits, so that the decoder applies it.
    decodes_scaled: bool = False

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

    def dequantize_input(
        self, x: PackedInput, smoothing: Tensor | None, in_features: int, rotation: int
    ) -> Tensor:
        raise NotImplementedError(f"{self.family} takes no quantized activations")

    def round_input(
        self, x: Tensor, group_size: int | None, input_scale: Tensor | None
    ) -> PackedInput:
        """Quantize activations for the FP8 or FP4 main loop."""
        raise NotImplementedError(f"{self.family} takes no FP4 or FP8 activations")

    def empty_input(self, x: Tensor, group_size: int | None) -> PackedInput:
        """Allocate `round_input`'s result."""
        raise NotImplementedError(f"{self.family} takes no FP4 or FP8 activations")


def _largest_input_scale(weights: Sequence[PackedWeight]) -> Tensor | None:
    """The scale that clips none of their inputs. If one isn't calibrated, neither is the whole."""
    scales = [w.input_scale for w in weights if w.input_scale is not None]
    return torch.stack(scales).amax(0) if len(scales) == len(weights) else None


FORMATS: dict[str, WeightFormat] = {}
Format = TypeVar("Format", bound=WeightFormat)


def register_format(weight_format: Format) -> Format:
    FORMATS[weight_format.name] = weight_format
    return weight_format
