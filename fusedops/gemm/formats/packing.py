"""Moves codes between one byte each, nibbles and the 32-bit words that kernels load."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.runtime.sizes import ceil_div

# A K block is 128 features. Kernels step along K in whole blocks, so K is padded to them.
K_BLOCK = 128
# A row must fit in a program's registers, and its int32 accumulator must not overflow.
MAX_FEATURES = 65536
MIN_ABSMAX = 2.0**-100  # keeps the reciprocal of a step finite


def padded(features: int) -> int:
    return ceil_div(features, K_BLOCK) * K_BLOCK


def span_of(group_size: int | None) -> int:
    """The features that a tile of words may mix: 64, unless that would mix two groups."""
    return min(group_size or 64, 64)


def pad_to(tensor: Tensor, size: int, value: int = 0) -> Tensor:
    """Pad or cut the last dimension to `size`."""
    return F.pad(tensor, (0, size - tensor.shape[-1]), value=value)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Split uint8 [..., K / 2] into uint8 [..., K], the low nibble first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    """The inverse of `unpack_nibbles`."""
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def as_words(pairs: Tensor) -> Tensor:
    return pairs.flatten().view(torch.int32).view(*pairs.shape[:-1], pairs.shape[-1] // 4)


def as_bytes(words: Tensor) -> Tensor:
    flat = words.clone(memory_format=torch.contiguous_format) if words.stride(-1) != 1 else words
    return flat.flatten().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])


def swap_axes(tensor: Tensor, first: int, second: int) -> Tensor:
    """Transpose each [first, second] block of the last dimension."""
    blocks = tensor.shape[-1] // (first * second)
    return tensor.unflatten(-1, (blocks, first, second)).mT.flatten(-3)


def pack_k_blocks(codes: Tensor) -> Tensor:
    """Pack 4-bit codes [..., N, K] into words, in the order that decodes with no shuffle.

    In a K block's word w, nibbles j and j + 4 hold features 32 j + 2 w and 32 j + 2 w + 1. One mask
    then yields the two halves of a tensor core's operand register.
    """
    return as_words(pack_nibbles(swap_axes(pad_to(codes, padded(codes.shape[-1])), 4, 32)))


def unpack_k_blocks(words: Tensor) -> Tensor:
    return swap_axes(unpack_nibbles(as_bytes(words)), 32, 4)


def owned(tensor: Tensor) -> Tensor:
    """A contiguous copy, with no gradient."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)
