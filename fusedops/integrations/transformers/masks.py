"""Implements transformers' mask interface with the flags per key of `flags.py`."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from fusedops.integrations.transformers.flags import QUERY, REAL, START, flags_to_mask
from fusedops.integrations.transformers.packing import (
    mark_starts,
    running,
    why_config_refuses_packing,
)
from fusedops.integrations.transformers.refusals import refuse, refuse_unless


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
    config: PreTrainedConfig | None = None,
    device: torch.device | None = None,
    **options: object,
) -> Tensor:
    """Describe a causal mask, with its padding, window and packing, as flags per key."""
    if "allow_is_bidirectional_skip" in options:
        refuse("a mask that isn't causal")
    if use_vmap or mask_function.__name__ == "or_mask":
        refuse("this model's custom mask function")
    has_window = local_size is not None and local_size == getattr(config, "sliding_window", None)
    slots = torch.arange(kv_length, device=device) + kv_offset
    # A static KV cache has slots beyond the newest token.
    is_real = (slots < q_offset + q_length).expand(batch_size, -1)
    is_query = is_real & (slots >= q_offset)
    if attention_mask is not None:
        if attention_mask.ndim != 2:
            refuse(f"a {attention_mask.ndim}-D mask")
        padded = F.pad(attention_mask, (0, kv_offset + kv_length - attention_mask.shape[1]))
        is_real = is_real & padded[:, kv_offset:]
    if local_size is not None:
        is_real = is_real & (slots > q_offset - local_size)
        if attention_mask is not None and q_length > 1 and has_window:
            _refuse_padding_inside_window(is_real, slots, local_size)

    # Attention chunks, and the packed sequences that transformers found, start at a token that
    # can't see the one before it.
    rows = torch.arange(batch_size, device=device)[:, None]
    # Padded and not clamped, since Inductor's CPU backend miscompiles a clamped index.
    is_start = F.pad(~mask_function(rows, rows * 0, slots[None, 1:], slots[None, :-1]), (1, 0))
    flags = REAL * is_real + START * is_start + QUERY * is_query

    may_be_packed = True
    packing = running.packing if running.config is config else None
    if packing is not None and q_length > 1:
        if packing.position_ids is None and packing.cu_seqlens is None:
            may_be_packed = local_size is not None and not has_window  # chunked attention
        else:
            reason = packing.why_refused or why_config_refuses_packing(
                config, kv_offset + kv_length, packing.separates_states
            )
            flags = mark_starts(flags, q_length, replace(packing, why_refused=reason))
    return flags_to_mask(flags, has_window=has_window, may_be_packed=may_be_packed)


def unpadded_key_flags(
    batch_size: int, q_length: int, kv_length: int, device: torch.device
) -> Tensor:
    """Describe the plain causal mask that a model means when it passes attention no mask."""
    is_query = torch.arange(kv_length, device=device) >= kv_length - q_length
    flags = (REAL + QUERY * is_query).expand(batch_size, -1)
    if running.packing is not None and q_length > 1:
        # Without a mask to carry them, the starts would be lost under gradient checkpointing.
        mark_starts(flags, q_length, replace(running.packing, why_refused="it builds no mask"))
    return flags_to_mask(flags, has_window=False, may_be_packed=True)


def _refuse_padding_inside_window(is_real: Tensor, slots: Tensor, window: int) -> None:
    """transformers' window counts the padding between two tokens, and the kernel's would not."""
    first = torch.where(is_real, slots, slots[-1]).amin(1)
    span = torch.where(is_real, slots, first[:, None] - 1).amax(1) - first + 1
    refuse_unless(
        ((span == is_real.sum(1)) | (span <= window)).all(),
        "padding between the tokens of a sliding window, as after a learned prefix",
    )
