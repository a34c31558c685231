"""Refuses the packed batches that a patched model's own attention would mix.

transformers keeps packed sequences apart only in some families, and only with no KV cache and no
padding mask. So rather than predict it, a hook looks at the mask that attention is given.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from fusedops.integrations.transformers.attention import is_foreign
from fusedops.integrations.transformers.packing import running
from fusedops.integrations.transformers.refusals import refuse_unless
from fusedops.integrations.transformers.registration import IMPLEMENTATION

_HIDDEN_BELOW = -1e4  # in a mask that is added to the scores


def check_kept_apart(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook that raises if a sequence's first token can see the tokens before it."""
    if (is_start := running.starts_for_own_attention) is None:
        return
    implementation = getattr(getattr(attention, "config", None), "_attn_implementation", "") or ""
    # Another library's attention has its own way to learn of packing.
    if implementation == IMPLEMENTATION or is_foreign(implementation):
        return
    masks = (each for each in (kwargs.get("attention_mask"), *args[1:]) if _is_mask(each))
    if (mask := next(masks, None)) is not None:
        is_start = is_start & _sees_earlier_tokens(mask, is_start)
    elif "flash" in implementation and kwargs.get("attention_mask") is None:
        reads_positions = kwargs.get("position_ids") is not None and len(is_start) == 1
        if reads_positions or kwargs.get("cu_seq_lens_q") is not None:
            return
    refuse_unless(
        ~is_start.any(),
        "packed sequences in this model: its own attention would mix them",
        "Give each sequence a row of its own. In many families, position_ids with use_cache=False "
        "and no attention_mask also keep them apart",
    )


def _is_mask(value: object) -> bool:
    return isinstance(value, BlockMask) or (isinstance(value, Tensor) and value.ndim == 4)


def _sees_earlier_tokens(mask: Tensor | BlockMask, is_start: Tensor) -> Tensor | bool:
    """For each token [B, T], whether the mask shows it any before it. True if it can't tell."""
    batch, length = is_start.shape
    if tuple(mask.shape[-2:]) != (length, length):
        return True
    if isinstance(mask, BlockMask):
        rows, tokens = (torch.arange(size, device=is_start.device) for size in (batch, length))
        rows, tokens = rows[:, None], tokens[None]
        return mask.mask_mod(rows, rows * 0, tokens, (tokens - 1).clamp(min=0))
    is_visible = mask[:, 0] > _HIDDEN_BELOW if mask.is_floating_point() else mask[:, 0] != 0
    return is_visible.tril(-1).any(-1).to(is_start.device)
