"""Implements transformers' attention interface with `packed_attention` and `paged_attention`."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fusedops.attention.checks import MAX_HEAD_DIM
from fusedops.attention.ops import packed_attention, paged_attention
from fusedops.integrations.transformers.layouts import (
    as_pages,
    cached_layout,
    decode_layout,
    packed_layout,
)
from fusedops.integrations.transformers.masks import FLAGS_DTYPE, QUERY, REAL
from fusedops.runtime.checks import FLOATS
from fusedops.runtime.precision import autocast

# Each changes the scores or asks for them. `cache` is continuous batching's.
_UNSUPPORTED = ("position_bias", "head_mask", "alibi", "indices", "block_indices", "cache")


def why_unsupported(module: Any) -> str | None:
    """Return the reason why fusedops can't run an attention module, or None if it can."""
    config = getattr(module, "config", None)
    is_causal = getattr(module, "is_causal", False) and getattr(config, "is_causal", True)
    if not is_causal or getattr(config, "is_encoder_decoder", False):
        return "it isn't a decoder's causal self-attention"
    if getattr(module, "head_dim", 0) > MAX_HEAD_DIM:
        return f"its head dimension is above {MAX_HEAD_DIM}"
    # The names of the keywords that it passes are among its code's constants.
    constants = inspect.unwrap(type(module).forward).__code__.co_consts
    names = {name for each in constants if isinstance(each, tuple) for name in each}
    names |= {name for name, _ in module.named_children()}
    if extras := names & {*_UNSUPPORTED, "indexer", "compressor"}:
        return f"fusedops has nothing for its {min(extras)}"
    dtypes = {parameter.dtype for parameter in module.parameters()}
    return None if torch.float64 not in dtypes else f"it is float64, expected one of {FLOATS}"


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Run causal attention from [B, heads, tokens, D] to [B, tokens, heads, D]; padding gets 0."""
    _refuse(module, attention_mask, dropout, is_causal, others)
    batch, _, num_queries, _ = query.shape
    if attention_mask is None:
        slots = torch.arange(key.shape[2], device=key.device).expand(batch, 1, 1, -1)
        attention_mask = REAL + QUERY * (slots >= key.shape[2] - num_queries)
    else:
        sliding_window = module.config.sliding_window if attention_mask.shape[1] == 2 else None
    options: dict[str, Any] = {"causal": True, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    options["window"] = None if sliding_window is None else (sliding_window - 1, 0)
    # Norms kept in fp32, as PEFT keeps them, widen the queries and keys and not the values.
    query, key, value = (
        autocast(query.to(value.dtype)),
        autocast(key.to(value.dtype)),
        autocast(value),
    )

    if num_queries == 1:
        table, cu_seqlens_q, seqlens_k = cached_layout(decode_layout, attention_mask, key.shape[1])
        caches = as_pages(key), as_pages(value)
        return paged_attention(query[:, :, 0], *caches, table, cu_seqlens_q, seqlens_k, **options)[
            :, None
        ], None
    layout = cached_layout(packed_layout, attention_mask, position_ids, cu_seq_lens_q, num_queries)
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    if layout.key_order is not None:
        q = q.index_select(0, layout.query_order)
        k, v = k.index_select(0, layout.key_order), v.index_select(0, layout.key_order)
    out = packed_attention(q, k, v, layout.cu_seqlens_q, layout.cu_seqlens_k, **options)
    if layout.key_order is not None:
        out = out.index_select(0, layout.query_places)
    return out.unflatten(0, (batch, num_queries)), None


def _refuse(
    module: Any, mask: Any, dropout: float, is_causal: bool | None, others: dict[str, Any]
) -> None:
    def refuse(what: str) -> None:
        raise NotImplementedError(
            f"fusedops attention can't honour {what}: use fusedops.patch(model, attention=False)"
        )

    if dropout:
        refuse(f"attention dropout ({dropout})")
    if mask is not None and getattr(mask, "dtype", None) != FLAGS_DTYPE:
        refuse("a custom 4-D mask")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        refuse("attention that isn't causal")
    if others.get("output_attentions", getattr(module.config, "output_attentions", False)):
        refuse("output_attentions")
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            refuse(name)
