"""Splits a batch between ranks, for a patched model whose attention then spans them."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedops.comm.context_parallel.exchange import check_ranks_agree
from fusedops.comm.context_parallel.ops import place_in
from fusedops.integrations.transformers.packing import (
    Packing,
    SplitBatch,
    find_starts,
    positions_from_cu_seqlens,
)
from fusedops.integrations.transformers.recurrent import carries_state, has_recurrent_layer_types
from fusedops.integrations.transformers.registration import IMPLEMENTATION
from fusedops.runtime.sizes import ceil_div

_IGNORED = -100
_BESIDE_TOKENS = ("attention_mask", "position_ids", "labels", "shift_labels")
_PER_TOKEN = ("input_ids", "inputs_embeds", *_BESIDE_TOKENS)
# What a padding-free collator adds, all of which the split's own description replaces.
_REPLACED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def split_batch(model: nn.Module, batch: Mapping[str, Any], group: Any) -> dict[str, Any]:
    """Flatten the batch into one row without its padding, and return this rank's slice."""
    given = {name: value for name, value in batch.items() if value is not None}
    name = "input_ids" if "input_ids" in given else "inputs_embeds"
    if name not in given:
        raise ValueError("batch has neither input_ids nor inputs_embeds")
    tokens, (rank, num_ranks) = given[name], place_in(group)
    if num_ranks > 1:
        facts = {key: _checksum(given.get(key)) for key in (*_PER_TOKEN, "cu_seq_lens_q")}
        whole = {f"the batch's {key}, of which each needs all": each for key, each in facts.items()}
        check_ranks_agree(group, next(model.parameters()).device, whole)
    _check_inputs(given, tokens)

    is_real, positions, cu_seqlens = _sequences(given, tokens)
    _check_model(model, int(positions.max()) + 1)
    size = max(ceil_div(cu_seqlens[-1], num_ranks), 1)

    def own_slice(values: Tensor, padding: int = 0) -> Tensor:
        own = values[is_real][rank * size : (rank + 1) * size]
        return torch.cat([own, own.new_full((size - len(own), *own.shape[1:]), padding)])[None]

    inputs = {key: value for key, value in given.items() if key not in _PER_TOKEN + _REPLACED}
    inputs |= {name: own_slice(tokens), "position_ids": own_slice(positions), "use_cache": False}
    inputs["cu_seq_lens_q"] = SplitBatch(cu_seqlens, size, group)
    if "labels" in given or "shift_labels" in given:
        ignored, targets = given.get("ignore_index", _IGNORED), given.get("shift_labels")
        if targets is None:
            targets = F.pad(given["labels"][:, 1:], (0, 1), value=ignored)
        count = given.get("num_items_in_batch", (targets[is_real] != ignored).sum().clamp(min=1))
        # `labels` only asks for a loss. A model that would shift it by itself fails on its shape.
        inputs |= {"labels": targets[:1, :0], "shift_labels": own_slice(targets, ignored)}
        # No tensor, which FSDP's mixed precision would round to 16 bits with the other inputs.
        inputs["num_items_in_batch"] = float(count) / num_ranks
    return inputs


def _checksum(value: Tensor | None) -> object:
    if value is None or value.is_floating_point():
        return getattr(value, "shape", None)
    weights = torch.arange(1, value.numel() + 1, device=value.device)
    return value.shape, int((value.flatten() * weights).sum())


def _check_inputs(given: dict[str, Any], tokens: Tensor) -> None:
    if tokens.ndim != (2 if "input_ids" in given else 3) or 0 in tokens.shape:
        raise ValueError(f"the batch's tokens have shape {list(tokens.shape)}, expected [B, T]")
    for name, value in given.items():
        if name in _BESIDE_TOKENS:
            is_shared = name == "position_ids" and value.shape == (1, tokens.shape[1])
            if value.shape != tokens.shape[:2] and not is_shared:
                expected = list(tokens.shape[:2])
                raise ValueError(f"{name} has shape {list(value.shape)}, expected {expected}")
        is_known = name in (*_PER_TOKEN, *_REPLACED, "num_items_in_batch")
        is_setting = isinstance(value, bool | int | float | str) and name != "logits_to_keep"
        if not (is_known or is_setting):
            raise NotImplementedError(f"fusedops can't split {name} between ranks")
    if "seq_idx" in given and not {"position_ids", "cu_seq_lens_q"} & given.keys():
        raise NotImplementedError("sequences that are packed by seq_idx need position_ids too")


def _sequences(given: dict[str, Any], tokens: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """Return which tokens [B, T] aren't padding, their positions, and the real ones' offsets."""
    shape = tokens.shape[:2]
    is_real = given.get("attention_mask", tokens.new_ones(shape)) != 0
    packing = Packing(given.get("position_ids"), given.get("cu_seq_lens_q"))
    if packing.position_ids is not None:
        positions = packing.position_ids = packing.position_ids.expand(shape)
    elif packing.cu_seqlens is not None:
        positions = positions_from_cu_seqlens(given["cu_seq_lens_q"], tokens)
    else:
        positions = torch.arange(shape[1], device=tokens.device).expand(shape)
    is_start, later_starts = is_real.cumsum(1) == 1, find_starts(is_real, packing)
    if later_starts is not None:
        is_start |= later_starts
    is_start = is_start[is_real]
    return is_real, positions, (*is_start.nonzero().flatten().tolist(), len(is_start))


def _check_model(model: nn.Module, num_positions: int) -> None:
    outermost = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if outermost is None:
        raise TypeError(f"model is of type {type(model).__name__}, expected a transformers model")
    config = outermost.config.get_text_config(decoder=True)
    decoders = [m for m in model.modules() if isinstance(m, PreTrainedModel) and m.config is config]
    is_patched = any(hasattr(decoder, "_fusedops_changes") for decoder in decoders)
    if config._attn_implementation != IMPLEMENTATION or not is_patched:
        raise ValueError("split_batch needs a model whose attention fusedops.patch has replaced")
    if reason := _why_not_splittable(decoders[-1], num_positions):
        raise NotImplementedError(f"fusedops can't split this model's batch: {reason}")


def _why_not_splittable(decoder: PreTrainedModel, num_positions: int) -> str | None:
    """What, other than attention, makes a token depend on its place in the rank's own row."""
    config, parts = decoder.config, list(decoder.modules())
    if has_recurrent_layer_types(config) or any(map(carries_state, parts)):
        return "its linear attention, Mamba or convolution layers carry state along the tokens"
    if any(
        getattr(config, name, 0) for name in ("attention_chunk_size", "attn_temperature_tuning")
    ):
        return "its attention counts tokens from the start of the row"
    if any(hasattr(part, "create_position_ids_from_input_ids") for part in parts):
        return "it numbers its positions in a way of its own"
    if any(_rescales_rope(part, num_positions) for part in parts):
        return "its RoPE depends on the batch's largest position, which differs between the ranks"
    return None


def _rescales_rope(module: Any, num_positions: int) -> bool:
    """Whether dynamic RoPE or LongRoPE would change its frequencies for this many positions."""
    if not hasattr(module, "rope_type") or not hasattr(module, "original_max_seq_len"):
        return False
    parameters = module.config.rope_parameters
    for each in parameters.values() if isinstance(module.rope_type, dict) else [parameters]:
        kind = (each or {}).get("rope_type", "default")
        if kind == "longrope" and num_positions > each["original_max_position_embeddings"]:
            return True
        if "dynamic" in kind and num_positions > module.original_max_seq_len:
            return True
    return False
