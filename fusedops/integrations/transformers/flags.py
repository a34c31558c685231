"""The flags per key that stand in for transformers' [queries, keys] attention mask.

They travel as a 4-D tensor, since transformers hands that to every layer untouched, also when
gradient checkpointing runs a layer again. Its dtype tells it from a user's mask. It is
[B, 1, 1, keys], and its two middle dimensions each carry one more fact by being expanded to 2,
since a shape can be read with no host sync.
"""

import torch
from torch import Tensor

FLAGS_DTYPE = torch.int16
REAL = 1  # not padding, and not behind the sliding window of every query
START = 2  # the first key of a sequence, which hides all keys before it
QUERY = 4  # a token of this forward pass, as opposed to one from the KV cache


def flags_to_mask(flags: Tensor, *, has_window: bool, may_be_packed: bool) -> Tensor:
    """Wrap flags [B, keys] as the mask that transformers passes to attention."""
    return flags.to(FLAGS_DTYPE)[:, None, None].expand(-1, 1 + has_window, 1 + may_be_packed, -1)


def flags_of(mask: Tensor) -> Tensor:
    """Unwrap the flags [B, keys] from a mask."""
    return mask[:, 0, 0]


def has_window(mask: Tensor) -> bool:
    """Whether the mask is for layers with the config's sliding window."""
    return mask.shape[1] == 2


def may_be_packed(mask: Tensor) -> bool:
    """Whether a row of the batch may hold more than one sequence."""
    return mask.shape[2] == 2


def true_first(condition: Tensor) -> Tensor:
    """Return the stable order that puts the true entries of the last dimension first."""
    return (~condition).to(torch.uint8).argsort(dim=-1, stable=True)


def real_queries(flags: Tensor, num_queries: int) -> Tensor:
    """Return which queries aren't padding: [B, num_queries]."""
    if flags.shape[1] != num_queries:
        flags = flags.gather(1, true_first(flags & QUERY != 0)[:, :num_queries])
    return flags & REAL != 0


def with_starts(flags: Tensor, is_start: Tensor) -> Tensor:
    """Add START to the keys of the queries where `is_start` [B, num_queries] is true."""
    if flags.shape[1] != is_start.shape[1]:
        is_query = flags & QUERY != 0
        is_start = is_query & is_start.gather(1, (is_query.cumsum(1) - 1).clamp(min=0))
    return torch.where(is_start, flags | START, flags)
