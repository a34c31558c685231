"""Packs the tokens that aren't ignored into the first rows, so that the GEMMs skip the others.

Their number stays on the device. The other rows are zero, so the GEMMs can run over whole tiles,
and a NaN in an ignored token reaches no gradient.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.loss.call import LossCall
from fusedops.loss.configs import ROW_ALIGNMENT, padded_sizes
from fusedops.runtime.arguments import as_matrix, strided
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_rows

_ROW_ALIGNMENT = tl.constexpr(ROW_ALIGNMENT)
_SCAN_BLOCK = 1024
BLOCK_TOKENS, BLOCK_FEATURES = 16, 256  # of the kernels that move rows


class Packed(NamedTuple):
    """R is the number of tokens, rounded up to whole tiles."""

    x: Tensor  # [R, H], with H rounded up to 16
    targets: Tensor  # [R], int32; -1 if ignored or out of range
    token_of_row: Tensor  # [R]; the padding has the numbers that follow the last token's
    num_kept: Tensor  # [1]

    def chunks(self, size: int) -> Iterator["Packed"]:
        """Runs of `size` rows, each with its own count of kept tokens."""
        starts = range(0, len(self.x), size)
        counts = self.num_kept[None]
        if len(starts) > 1:
            firsts = torch.arange(0, len(self.x), size, dtype=torch.int32, device=self.x.device)
            # 16 bytes apart, so that all the chunks run the same compiled kernels.
            counts = (self.num_kept - firsts).clamp_(0, size)[:, None].repeat(1, 4)[:, :1]
        for start, count in zip(starts, counts, strict=True):
            rows = slice(start, start + size)
            yield Packed(self.x[rows], self.targets[rows], self.token_of_row[rows], count)


@triton.jit
def rows_in_use(num_kept: tl.tensor) -> tl.tensor:
    """The rows that the GEMMs cover: whole tiles, and at least one."""
    return tl.maximum(tl.cdiv(tl.load(num_kept), _ROW_ALIGNMENT), 1) * _ROW_ALIGNMENT


@triton.jit(do_not_specialize=["num_tokens", "num_rows", "ignore_index"])
def assign_rows_kernel(
    targets: tl.tuple, packed_targets: tl.tensor, token_of_row: tl.tensor, num_kept: tl.tensor,
    num_tokens: tl.tensor, num_rows: tl.tensor, ignore_index: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """One program. Kept tokens fill the rows from the first, and the others from the last."""
    pointer, stride = targets
    total = 0
    for first in range(0, num_rows, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        target = tl.load(pointer + tokens.to(tl.int64) * stride, tokens < num_tokens, other=0)
        is_kept = (tokens < num_tokens) & (target != ignore_index)
        flags = is_kept.to(tl.int32)
        kept_before = total + tl.cumsum(flags) - flags
        rows = tl.where(is_kept, kept_before, num_rows - 1 - (tokens - kept_before))
        tl.store(token_of_row + rows, tokens, tokens < num_rows)
        target = tl.where(is_kept & (target >= 0) & (target < V), target, -1)
        tl.store(packed_targets + rows, target.to(tl.int32), tokens < num_rows)
        total += tl.sum(flags)
    tl.store(num_kept, total)


@triton.jit
def pack_rows_kernel(
    x: tl.tuple, packed_x: tl.tensor, token_of_row: tl.tensor, num_kept: tl.tensor,
    H: tl.constexpr, PADDED_H: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_FEATURES: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    features = tl.program_id(1) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)
    tokens, rows = tl.load(token_of_row + rows), rows[:, None]
    values = load_rows(x, tokens, features, (rows < tl.load(num_kept)) & (features < H)[None, :])
    pointers = packed_x + rows.to(tl.int64) * PADDED_H + features[None, :]
    tl.store(pointers, values, (features < PADDED_H)[None, :])


def per_token(tensor: Tensor) -> tuple[Tensor, int]:
    """A kernel argument for one value per token: the pointer and the stride."""
    return strided(tensor.reshape(-1))


def pack(x: Tensor, vocab_size: int, call: LossCall) -> Packed:
    num_tokens, hidden = call.targets.numel(), x.shape[-1]
    num_rows, padded_hidden, _ = padded_sizes(num_tokens, hidden, vocab_size)
    indices = (x.new_empty(size, dtype=torch.int32) for size in (num_rows, num_rows, 1))
    packed = Packed(x.new_empty(num_rows, padded_hidden), *indices)
    launch(
        assign_rows_kernel,
        (1,),
        per_token(call.targets), packed.targets, packed.token_of_row, packed.num_kept,
        num_tokens, num_rows, call.ignore_index, V=vocab_size, BLOCK=_SCAN_BLOCK,
    )
    launch(
        pack_rows_kernel,
        (num_rows // BLOCK_TOKENS, ceil_div(padded_hidden, BLOCK_FEATURES)),
        as_matrix(x), packed.x, packed.token_of_row, packed.num_kept,
        H=hidden, PADDED_H=padded_hidden, BLOCK_TOKENS=BLOCK_TOKENS, BLOCK_FEATURES=BLOCK_FEATURES,
    )
    return packed
