"""Tells a model's recurrent layers where the sequences of a batch start.

A decoder's hook passes this as the `seq_idx` keyword, which transformers hands to every such layer,
also when gradient checkpointing runs one again.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.integrations.transformers.layouts import offsets_of_starts
from fusedops.integrations.transformers.packing import Packing, find_starts

KEYWORD = "seq_idx"


class Sequences(NamedTuple):
    """The sequences of a flattened batch. Padding stays in place, as it does in transformers."""

    cu_seqlens: Tensor
    # [B]: each row's first sequence, which continues the cache's state, and its last, which leaves
    # its state there. They are None if each row is one sequence.
    first: Tensor | None = None
    last: Tensor | None = None

    def initial_states(self, by_row: Tensor) -> Tensor:
        """Copy the cache's states, and give zeros to the sequences that start inside a row."""
        if self.first is None:
            return by_row.clone()
        zeros = by_row.new_zeros(self.cu_seqlens.shape[0] - 1, *by_row.shape[1:])
        return zeros.index_copy(0, self.first, by_row)

    def final_states(self, by_sequence: Tensor) -> Tensor:
        return by_sequence if self.last is None else by_sequence.index_select(0, self.last)


def one_per_row(tokens: Tensor) -> Sequences:
    """Describe a batch [B, T, ...] that isn't packed."""
    batch, length = tokens.shape[:2]
    return Sequences(torch.arange(batch + 1, dtype=torch.int32, device=tokens.device) * length)


def find_sequences(tokens: Tensor, mask: object, packing: Packing) -> Sequences:
    """Find the sequences of a batch [B, T, ...], given the decoder's `attention_mask`."""
    batch, length = tokens.shape[:2]
    if length == 1 or (packing.position_ids is None and packing.cu_seqlens is None):
        return one_per_row(tokens)
    is_real = _real_tokens(tokens, mask)
    is_start = find_starts(is_real, packing)
    assert is_start is not None
    if packing.cu_seqlens is None:
        starts = offsets_of_starts(is_start)
    else:  # which saves counting the sequences on the host
        starts = packing.cu_seqlens[:-1].to(tokens.device).clamp(0, batch * length)
    rows = torch.arange(batch + 1, device=tokens.device) * length
    cu_seqlens = torch.cat([starts, rows[-1:]]).int()
    ends = torch.stack([rows[:-1], rows[:-1] + is_real.cumsum(1).argmax(1)])
    first, last = (starts <= ends[..., None]).sum(-1) - 1
    return Sequences(cu_seqlens, first, last)


def _real_tokens(tokens: Tensor, mask: object) -> Tensor:
    if isinstance(mask, Mapping):  # `generate` has made one for each type of layer
        mask = mask.get("linear_attention", mask.get("conv"))
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask[:, -tokens.shape[1] :].to(tokens.device) != 0
    return tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
