"""Implements transformers' mask interface with flags per key, not a [queries, keys] mask.

The flags travel as a 4-D tensor, since that is what transformers passes through untouched. Its
dtype tells it from a user's mask. It is [B, 1, 1, keys], or [B, 2, 1, keys] under a window.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FLAGS_DTYPE = torch.int16
REAL, START, QUERY = 1, 2, 4  # no padding and within reach; hides all before it; is being computed


def create_key_flags(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    config: Any = None,
    device: Any = None,
    **options: Any,
) -> Tensor:
    if "allow_is_bidirectional_skip" in options:
        raise NotImplementedError("fusedops runs transformers' causal attention only")
    if use_vmap or mask_function.__name__ == "or_mask":
        raise NotImplementedError("fusedops can't honour this model's custom mask function")
    has_window = local_size is not None and local_size == getattr(config, "sliding_window", None)
    slots = torch.arange(kv_length, device=device) + kv_offset
    # A static cache has slots beyond the newest token.
    is_real = (slots < q_offset + q_length).expand(batch_size, -1)
    is_query = is_real & (slots >= q_offset)
    if attention_mask is not None:
        if attention_mask.ndim != 2:
            raise NotImplementedError(f"fusedops can't honour a {attention_mask.ndim}-D mask")
        padded = F.pad(attention_mask, (0, kv_offset + kv_length - attention_mask.shape[1]))
        is_real = is_real & padded[:, kv_offset:]
    if local_size is not None:
        is_real = is_real & (slots > q_offset - local_size)
        if attention_mask is not None and q_length > 1 and has_window:
            _refuse_holes(is_real, slots, local_size)

    # Packed sequences and chunks begin where a token can't see the one before it.
    rows = torch.arange(batch_size, device=device)[:, None]
    is_start = ~mask_function(rows, rows * 0, slots[None], (slots[None] - 1).clamp(min=0))
    flags = REAL * is_real + START * is_start + QUERY * is_query
    return flags.to(FLAGS_DTYPE)[:, None, None].expand(-1, 1 + has_window, -1, -1)


def _refuse_holes(is_real: Tensor, slots: Tensor, window: int) -> None:
    """transformers' window counts the padding between two tokens, and ours would not."""
    first = torch.where(is_real, slots, slots[-1]).amin(1)
    span = torch.where(is_real, slots, first[:, None] - 1).amax(1) - first + 1
    is_sound = ((span == is_real.sum(1)) | (span <= window)).all()
    message = (
        "fusedops can't honour padding between the tokens of a sliding window, as after a learned"
        " prefix: use fusedops.patch(model, attention=False)"
    )
    if torch.compiler.is_compiling():
        torch._assert_async(is_sound, message)
    elif not is_sound:
        raise NotImplementedError(message)
