"""Finds where packed sequences start, from `position_ids` or `cu_seq_lens_q`.

transformers' masks find them only with no KV cache and no padding mask, and many families never
pass positions to attention. So `hooks.py` notes a decoder's inputs in `running`, and the mask
function marks the starts in the flags, which reach every attention layer.
"""

import threading
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from fusedops.integrations.transformers.flags import real_queries, with_starts
from fusedops.integrations.transformers.recurrent import has_recurrent_layer_types
from fusedops.integrations.transformers.refusals import DONT_PACK, DONT_SPLIT, refuse, refuse_unless


class SplitBatch:
    """What `split_batch` passes as `cu_seq_lens_q`: the whole batch, of which a rank has a slice.

    It is no tensor or dataclass, so that DDP and FSDP hand it on as it is, and so that code which
    would take the slice for a whole batch fails on it.
    """

    def __init__(self, cu_seqlens: tuple[int, ...], tokens_per_rank: int, group: object) -> None:
        self.cu_seqlens, self.tokens_per_rank, self.group = cu_seqlens, tokens_per_rank, group


@dataclass
class Packing:
    """The inputs that say how a batch is packed. With neither, each row is one sequence."""

    position_ids: Tensor | None
    cu_seqlens: Tensor | None
    why_refused: str | None = None  # if the model can't keep packed sequences apart
    separates_states: bool = False  # whether its recurrent layers are told where sequences start


class _RunningDecoder(threading.local):
    """The patched decoder whose forward pass this thread is in, if there is one."""

    def __init__(self) -> None:
        # Not as class attributes: torch.compile's guards on those fail for a thread-local object.
        self.config: PreTrainedConfig | None = None
        self.packing: Packing | None = None
        # [B, T], where fusedops attention is not used
        self.starts_for_own_attention: Tensor | None = None


running = _RunningDecoder()


def why_config_refuses_packing(
    config: PreTrainedConfig, num_keys: int, separates_states: bool
) -> str | None:
    """Return the reason why rows of `num_keys` tokens can't be packed, as far as a config shows."""
    if has_recurrent_layer_types(config) and not separates_states:
        return "its linear attention, Mamba or convolution layers carry state from one to the next"
    # Llama 4 counts both of these from the start of the row, whatever the positions are.
    chunk_size = getattr(config, "attention_chunk_size", None)
    if chunk_size is not None and num_keys > chunk_size:
        return f"a row is longer than attention_chunk_size ({chunk_size})"
    if getattr(config, "attn_temperature_tuning", False) and num_keys >= config.floor_scale:
        return f"a row reaches floor_scale ({config.floor_scale}), where queries are rescaled"
    return None


def mark_starts(flags: Tensor, num_queries: int, packing: Packing) -> Tensor:
    """Add START to the flags [B, keys] of each token that begins a packed sequence."""
    if packing.cu_seqlens is not None and flags.shape[1] != num_queries:
        refuse("cu_seq_lens_q together with earlier tokens or a static KV cache", DONT_PACK)
    is_start = find_starts(real_queries(flags, num_queries), packing)
    return flags if is_start is None else with_starts(flags, is_start)


def find_starts(is_real: Tensor, packing: Packing) -> Tensor | None:
    """Return which tokens [B, T] begin a row's later sequences. Raise if the model can't pack."""
    if isinstance(packing.cu_seqlens, SplitBatch):
        if packing.why_refused is not None:
            refuse(f"a split batch in this model: {packing.why_refused}", DONT_SPLIT)
        return None  # attention finds them in the whole batch's offsets
    if packing.cu_seqlens is not None:
        is_start = _starts_from_cu_seqlens(packing.cu_seqlens.to(is_real.device), is_real)
    elif packing.position_ids is not None:
        is_start = _starts_from_positions(packing.position_ids.to(is_real.device), is_real)
    else:
        return None
    # A row's first token continues whatever is in the KV cache, as it does in transformers.
    is_start = is_start & is_real & (is_real.cumsum(1) > 1)
    if packing.why_refused is not None:
        what = f"packed sequences in this model: {packing.why_refused}"
        refuse_unless(~is_start.any(), what, DONT_PACK)
    return is_start


def _starts_from_positions(position_ids: Tensor, is_real: Tensor) -> Tensor:
    if position_ids.ndim == 3:
        # M-RoPE has [axes, B, T]. Inside an image, some of the axes return to 0.
        return (position_ids == 0).all(0)
    # Some families count from 1 or 2, so a sequence starts at the row's lowest position.
    lowest = torch.where(is_real, position_ids, position_ids.max()).amin(1, keepdim=True)
    # The rest of a text that was cut at the end of a row may start at any earlier position.
    falls = (position_ids[:, 1:] < position_ids[:, :-1]) & is_real[:, :-1]
    return (position_ids == lowest) | F.pad(falls, (1, 0))


def _starts_from_cu_seqlens(cu_seqlens: Tensor, is_real: Tensor) -> Tensor:
    """Read offsets into the flattened [B * T] batch. Repeated ones are empty sequences."""
    batch, length = is_real.shape
    total = batch * length
    offsets = cu_seqlens[:-1].long().clamp(0, total)
    is_start = is_real.new_zeros(total + 1).index_fill(0, offsets, True)[:total].view(batch, length)
    ascends = (cu_seqlens.diff() >= 0).all() & (cu_seqlens[-1] <= total)
    # Offsets that leave out the padding, as flash-attn's do, end before the last real token.
    is_beyond = torch.arange(total, device=is_real.device).view(batch, length) >= cu_seqlens[-1]
    counts_padding = is_real.all() | ~(is_real & is_beyond).any()
    refuse_unless(
        is_start[:, 0].all() & ascends & counts_padding,
        "this cu_seq_lens_q",
        "It must ascend over the flattened batch, padding included, with an entry for the start of "
        "every row",
    )
    return is_start


def positions_from_cu_seqlens(cu_seqlens: Tensor, tokens: Tensor) -> Tensor:
    """Return the `position_ids` of tokens [B, T, ...], counted from each sequence's start."""
    batch, length = tokens.shape[:2]
    cu_seqlens = cu_seqlens.to(tokens.device)
    offsets = torch.arange(batch * length, device=tokens.device)
    sequences = torch.bucketize(offsets, cu_seqlens[1:-1], right=True)
    return (offsets - cu_seqlens[sequences]).clamp(min=0).view(batch, length)
