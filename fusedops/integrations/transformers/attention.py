"""transformers' attention interface, on `packed_attention` and `paged_attention`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.attention.checks import MAX_HEAD_DIM
from fusedops.attention.ops import packed_attention, paged_attention
from fusedops.integrations.transformers.masks import FLAGS_DTYPE, QUERY, REAL, START
from fusedops.runtime.checks import FLOATS
from fusedops.runtime.precision import autocast

# Each changes the scores or asks for them. `cache` is continuous batching's.
_UNSUPPORTED = ("position_bias", "head_mask", "alibi", "indices", "block_indices", "cache")


def obstacle(module: Any) -> str | None:
    config = getattr(module, "config", None)
    is_causal = getattr(module, "is_causal", False) and getattr(config, "is_causal", True)
    if not is_causal or getattr(config, "is_encoder_decoder", False):
        return "it isn't a decoder's causal self-attention"
    if getattr(module, "head_dim", 0) > MAX_HEAD_DIM:
        return f"its heads are larger than {MAX_HEAD_DIM}"
    dtypes = {parameter.dtype for parameter in module.parameters()}
    return None if torch.float64 not in dtypes else f"it is float64, expected one of {FLOATS}"


def forward(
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
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [B, heads, tokens, D] to [B, tokens, heads, D]. Padding gets zeros."""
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
        table, boundaries, lengths = _once(_decode_layout, attention_mask, key.shape[1])
        caches = _as_pages(key), _as_pages(value)
        return paged_attention(query[:, :, 0], *caches, table, boundaries, lengths, **options)[
            :, None
        ], None
    layout = _once(_packed_layout, attention_mask, position_ids, num_queries)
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
    if others.get("output_attentions"):
        refuse("output_attentions")
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            refuse(name)


def _once(layout_of: Any, mask: Tensor, *args: Any) -> Any:
    """A layout is kept on the mask, which all the layers of one pass share."""
    if torch.compiler.is_compiling():
        return layout_of(mask[:, 0, 0], *args)
    layouts = vars(mask).setdefault("_fusedops_layouts", {})
    key = tuple(
        (id(x), x.is_inference() or x._version) if isinstance(x, Tensor) else x for x in args
    )
    if key not in layouts:
        layouts[key] = layout_of(mask[:, 0, 0], *args), args  # which keeps their ids taken
    return layouts[key][0]


def _real_first(is_real: Tensor) -> Tensor:
    return (~is_real).to(torch.uint8).argsort(dim=-1, stable=True)


def _decode_layout(flags: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """A page table of each row's real keys. It needs no sync, so a static cache can be graphed."""
    batch, num_keys = flags.shape
    sequences = (flags & START != 0).cumsum(1)
    current = (sequences * (flags & QUERY != 0)).amax(1, keepdim=True)
    is_real = (flags & REAL != 0) & (sequences == current)
    rows = torch.arange(batch + 1, device=flags.device)
    return rows[:-1, None] * (kv_heads * num_keys) + _real_first(is_real), rows, is_real.sum(1)


def _as_pages(cache: Tensor) -> Tensor:
    """[B, heads, keys, D] as pages of one key, with no copy. Key j of row b is page
    b * heads * keys + j; the pages between are overlapping views that no table names.
    """
    batch, heads, keys, size = cache.shape
    pages = (batch - 1) * heads * keys + keys
    return cache.contiguous().as_strided((pages, 1, heads, size), (size, size, keys * size, 1))


class _Packed(NamedTuple):
    """The orders put real tokens first, and are None if all are real."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    query_order: Any = None
    query_places: Any = None
    key_order: Any = None


def _packed_layout(flags: Tensor, position_ids: Tensor | None, num_queries: int) -> _Packed:
    """It reads the number of sequences on the host."""
    is_real, is_query = flags & REAL != 0, flags & QUERY != 0
    query_slots = _real_first(is_query)[:, :num_queries]
    is_real_query = is_real.gather(1, query_slots)
    is_start = flags & START != 0
    if position_ids is not None and position_ids.ndim == 2:
        # transformers finds packed sequences itself only without a cache, and not in every model.
        restarts = (position_ids == 0) & is_real_query
        is_start = is_start | torch.zeros_like(is_start).scatter(1, query_slots, restarts)
    starts = F.pad(is_start[:, 1:], (1, 0), value=True).flatten().nonzero()[:, 0]

    def boundaries(is_counted: Tensor) -> Tensor:
        counts = F.pad(is_counted.flatten().cumsum(0), (1, 0))
        return torch.cat([counts[starts], counts[-1:]]).int()

    layout = _Packed(boundaries(is_real & is_query), boundaries(is_real))
    if not torch.compiler.is_compiling() and is_real.all():
        return layout
    order = _real_first(is_real_query.flatten())
    return _Packed(*layout[:2], order, order.argsort(), _real_first(is_real.flatten()))
