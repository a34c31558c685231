"""Device code that finds a program's sequence.

The padding after the last sequence counts as one more, whose inputs all read as zero. The same
code that serves a sequence therefore writes its zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.kernels.common.varlen import find_tile, start_and_length


class Span(NamedTuple):
    idx: tl.tensor  # `batch` for the padding
    start: tl.tensor
    length: tl.tensor  # tokens to write
    live: tl.tensor  # tokens to read: `length`, or none in the padding


def count_tiles(x: Tensor, batch: int, block: int) -> int:
    """The grid size for `find_span`. Every sequence has at least one tile, even an empty one."""
    return x.shape[0] // block + batch + 1


@triton.jit
def load_span(
    cu_seqlens: tl.tuple, idx: tl.tensor, batch: tl.tensor, num_tokens: tl.tensor
) -> Span:
    start, length = start_and_length(cu_seqlens, idx, batch, num_tokens)
    return Span(idx, start, length, tl.where(idx < batch, length, 0))


@triton.jit
def find_span(
    cu_seqlens: tl.tuple, tile: tl.tensor, batch: tl.tensor, num_tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """A tile's sequence, and the tile's first position in it, which may lie past its end."""
    idx, first = find_tile(cu_seqlens, batch, num_tokens, tile, 1, BLOCK)
    return load_span(cu_seqlens, idx, batch, num_tokens), first


@triton.jit
def first_tile(span: Span, BLOCK: tl.constexpr) -> tl.tensor:
    """The inverse of `find_span`."""
    return span.start // BLOCK + span.idx


@triton.jit
def load_state_index(state_indices: tl.tuple, token: tl.tensor, num_states: tl.tensor) -> tl.tuple:
    """A decode token's state, and whether it has one. An index past the pool counts as padding."""
    pointer, stride = state_indices
    index = tl.load(pointer + token * stride).to(tl.int64)
    return index, (index >= 0) & (index < num_states)
