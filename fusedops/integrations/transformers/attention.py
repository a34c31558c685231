"""Implements transformers' attention interface with `packed_attention` and `paged_attention`."""

import inspect
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fusedops.attention.checks import MAX_HEAD_DIM
from fusedops.attention.ops import packed_attention, paged_attention
from fusedops.comm.context_parallel.ops import Options, attend_across_ranks, outside_graphs
from fusedops.integrations.transformers.flags import FLAGS_DTYPE, has_window
from fusedops.integrations.transformers.layouts import (
    PackedLayout,
    as_pages,
    cached_layout,
    decode_layout,
    packed_layout,
)
from fusedops.integrations.transformers.masks import unpadded_key_flags
from fusedops.integrations.transformers.packing import (
    SplitBatch,
    running,
    why_config_refuses_packing,
)
from fusedops.integrations.transformers.refusals import DONT_SPLIT, refuse
from fusedops.integrations.transformers.sequences import KEYWORD, Sequences
from fusedops.runtime.checks import FLOATS
from fusedops.runtime.precision import autocast

# Each changes the scores, except `cache`, which is the paged KV cache of continuous batching.
_UNSUPPORTED_KEYWORDS = ("position_bias", "head_mask", "alibi", "indices", "block_indices", "cache")
_SPARSE_ATTENTION_PARTS = ("indexer", "compressor")


def is_attention(module: nn.Module) -> bool:
    """Whether a module computes attention, as opposed to wrapping one that does."""
    if "ALL_ATTENTION_FUNCTIONS" in _names_in_forward(module):
        return True
    is_named = type(module).__name__.endswith("Attention")
    return is_named and not any(map(is_attention, module.children()))


def builds_masks(model: nn.Module) -> bool:
    """Whether a model builds its attention masks, as opposed to being handed them."""
    return any("mask" in name for each in model.modules() for name in _names_in_forward(each))


def why_no_mask_can_separate(module: nn.Module, model: nn.Module) -> str | None:
    """Return the reason why a model's own attention mixes packed sequences, whatever its mask."""
    if hasattr(module, "compressor"):
        return "its attention compresses neighbouring tokens into one key"
    names = (name for each in model.modules() for name in _names_in_forward(each))
    if not any("causal_mask" in name for name in names):
        return "its attention takes no causal mask from transformers"
    return None


def _names_in_forward(module: nn.Module) -> set[str]:
    """Return the globals and attributes that a module's forward refers to, also in lambdas."""

    def names_in(code: object) -> set[str]:
        if not isinstance(code, CodeType):
            return set()
        return set(code.co_names).union(*map(names_in, code.co_consts))

    return names_in(getattr(inspect.unwrap(type(module).forward), "__code__", None))


def is_foreign(implementation: str | None) -> bool:
    """Whether another library supplies this attention, as sequence parallelism does."""
    if implementation not in ALL_ATTENTION_FUNCTIONS:
        return False
    function = ALL_ATTENTION_FUNCTIONS[implementation]
    package = getattr(getattr(function, "func", function), "__module__", None) or ""
    return not package.startswith(("transformers.", "fusedops."))


def why_unsupported(module: Any) -> str | None:
    """Return the reason why fusedops can't run an attention module, or None if it can."""
    config = getattr(module, "config", None)
    code = inspect.unwrap(type(module).forward).__code__
    is_causal = getattr(module, "is_causal", False) and getattr(config, "is_causal", True)
    if not is_causal or getattr(config, "is_encoder_decoder", False):
        return "it isn't a decoder's causal self-attention"
    if is_foreign(getattr(config, "_attn_implementation", None)):
        return "another library supplies its attention function"
    if getattr(module, "head_dim", 0) > MAX_HEAD_DIM:
        return f"its head dimension is above {MAX_HEAD_DIM}"
    # The names of the keywords that it passes are among its code's constants.
    names = {name for each in code.co_consts if isinstance(each, tuple) for name in each}
    names |= {name for name, _ in module.named_children()}
    if extras := names & {*_UNSUPPORTED_KEYWORDS, *_SPARSE_ATTENTION_PARTS}:
        return f"fusedops has nothing for its {min(extras)}"
    dtypes = {parameter.dtype for parameter in module.parameters()}
    return None if torch.float64 not in dtypes else f"it is float64, expected one of {FLOATS}"


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | SplitBatch | None = None,
    is_causal: bool | None = None,
    **keywords: object,
) -> tuple[Tensor, None]:
    """Run causal attention from [B, heads, tokens, D] to [B, tokens, heads, D]; padding gets 0."""
    _refuse_unsupported(module, attention_mask, dropout, is_causal, keywords)
    config = module.config
    batch, _, num_queries, _ = query.shape
    _, kv_heads, num_keys, _ = key.shape
    if attention_mask is None:
        attention_mask = unpadded_key_flags(batch, num_queries, num_keys, key.device)
    else:
        sliding_window = config.sliding_window if has_window(attention_mask) else None
    options: dict[str, Any] = {"causal": True, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    options["window"] = None if sliding_window is None else (sliding_window - 1, 0)
    # Norms kept in fp32, as PEFT keeps them, widen the queries and keys and not the values.
    query, key, value = (autocast(x.to(value.dtype)) for x in (query, key, value))

    if isinstance(cu_seq_lens_q, SplitBatch):
        return _split_attention(query, key, value, cu_seq_lens_q, options)[None], None
    if running.packing is not None and isinstance(running.packing.cu_seqlens, SplitBatch):
        refuse("a split batch in this model: its layers don't pass cu_seq_lens_q on", DONT_SPLIT)
    if num_queries == 1:
        pages = cached_layout(decode_layout, attention_mask, kv_heads=kv_heads)
        out = paged_attention(query[:, :, 0], as_pages(key), as_pages(value), *pages, **options)
        return out[:, None], None
    separates_states = isinstance(keywords.get(KEYWORD), Sequences)
    layout = cached_layout(
        packed_layout,
        attention_mask,
        num_queries=num_queries,
        position_ids=position_ids,
        cu_seqlens=cu_seq_lens_q,
        has_chunks=getattr(config, "attention_chunk_size", None) is not None,
        why_refused=why_config_refuses_packing(config, num_keys, separates_states),
    )
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    return _varlen_attention(q, k, v, layout, options).unflatten(0, (batch, num_queries)), None


def _varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: PackedLayout, options: dict[str, Any]
) -> Tensor:
    unpadding = layout.unpadding
    if unpadding is not None:
        q = q.index_select(0, unpadding.query_order)
        k, v = k.index_select(0, unpadding.key_order), v.index_select(0, unpadding.key_order)
    out = packed_attention(q, k, v, layout.cu_seqlens_q, layout.cu_seqlens_k, **options)
    return out if unpadding is None else out.index_select(0, unpadding.inverse_query_order)


def _split_attention(
    query: Tensor, key: Tensor, value: Tensor, split: SplitBatch, options: dict[str, Any]
) -> Tensor:
    if (len(query), query.shape[2], key.shape[2]) != (1, *[split.tokens_per_rank] * 2):
        refuse("a split batch with added tokens, as from a KV cache or prompt tuning", DONT_SPLIT)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    attend = outside_graphs(attend_across_ranks)
    return attend(q, k, v, split.cu_seqlens, split.group, Options(**options))


def _refuse_unsupported(
    module: Any, mask: object, dropout: float, is_causal: bool | None, keywords: dict[str, object]
) -> None:
    # It shards the tokens, and joins the ranks by wrapping this function, which we never call.
    sdpa: Any = F.scaled_dot_product_attention
    if isinstance(sdpa, FunctionType) and sdpa.__module__.startswith("torch.distributed"):
        refuse("torch's context_parallel", "Use fusedops.integrations.transformers.split_batch")
    if dropout:
        refuse(f"attention dropout ({dropout})")
    if mask is not None and getattr(mask, "dtype", None) != FLAGS_DTYPE:
        refuse("a custom 4-D mask")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        refuse("attention that isn't causal")
    if keywords.get("output_attentions", getattr(module.config, "output_attentions", False)):
        refuse("output_attentions")
    for name in _UNSUPPORTED_KEYWORDS:
        if keywords.get(name) is not None:
            refuse(name)
