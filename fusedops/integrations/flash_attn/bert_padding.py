"""flash-attn's helpers to go between a padded batch and packed sequences. All have gradients."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fusedops.runtime.checks import check_same_shape, check_shape

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "rearrange",  # einops', which RL trainers import from flash-attn's module
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Gather the rows ``input[indices]``."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Gather the rows ``input[indices]``, and also return ``input`` for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Scatter the rows of ``values`` to ``indices``, among ``first_axis_dim`` rows of zeros."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: scatter tokens [T, ...] to [batch, seqlen, ...], with zeros between."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of a padded batch end to end.

    Args:
        hidden_states: [B, S, ...].
        attention_mask: [B, S], nonzero for a token and 0 for padding.
        unused_mask: [B, S], nonzero for padding that is to keep its place in the result.

    Returns:
        The kept tokens [T, ...], their indices in the flattened batch, ``cu_seqlens`` [B + 1], the
        longest sequence's length, and each sequence's length by ``attention_mask`` alone.
    """
    _check_per_token("attention_mask", attention_mask, hidden_states)
    is_used = is_kept = attention_mask != 0
    if unused_mask is not None:
        check_same_shape("unused_mask", unused_mask, "attention_mask", attention_mask)
        is_kept = is_used | (unused_mask != 0)
    return *_pack(hidden_states, is_kept, is_kept.sum(1)), is_used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Pack a batch whose rows each hold several sequences and then padding.

    Args:
        hidden_states: [B, S, ...].
        attention_mask_in_length: [B, S], the lengths of each row's sequences and then zeros.

    Returns:
        The first four results of `unpad_input`.
    """
    lengths = attention_mask_in_length
    _check_per_token("attention_mask_in_length", lengths, hidden_states)
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, is_kept, lengths[lengths != 0])


def _check_per_token(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if hidden_states.ndim < 2:
        raise ValueError(
            f"hidden_states has shape {list(hidden_states.shape)}, expected [B, S, ...]"
        )
    check_shape(name, mask, B=hidden_states.shape[0], S=hidden_states.shape[1])


def _pack(padded: Tensor, is_kept: Tensor, seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero()[:, 0]
    seqlens = F.pad(seqlens, (1, 0))
    tokens = index_first_axis(padded.flatten(0, 1), indices)
    return tokens, indices, seqlens.cumsum(0, dtype=torch.int32), int(seqlens.max())
