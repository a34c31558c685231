"""Turns the key flags of a batch into the page table or `cu_seqlens` of the attention ops."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.integrations.transformers.masks import QUERY, REAL, START


def cached_layout(layout_of: Any, mask: Tensor, *args: Any) -> Any:
    """Compute a layout once per forward pass, by caching it on the mask that all layers share."""
    if torch.compiler.is_compiling():
        # A training graph merges the repeats itself, and checkpointing allows no side effect.
        if torch.is_grad_enabled():
            return layout_of(mask[:, 0, 0], *args)
        holder: Any = mask
        sizes = [None if isinstance(x, Tensor) else x for x in args]
        if not hasattr(mask, "_fusedops_traced") or holder._fusedops_traced[0] != sizes:
            holder._fusedops_traced = sizes, layout_of(mask[:, 0, 0], *args)
        return holder._fusedops_traced[1]
    layouts = vars(mask).setdefault("_fusedops_layouts", {})
    key = tuple(
        (id(x), x.is_inference() or x._version) if isinstance(x, Tensor) else x for x in args
    )
    if key not in layouts:
        layouts[key] = layout_of(mask[:, 0, 0], *args), args  # which keeps their ids taken
    return layouts[key][0]


def _real_first(is_real: Tensor) -> Tensor:
    return (~is_real).to(torch.uint8).argsort(dim=-1, stable=True)


def decode_layout(flags: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """A page table of each row's real keys. It needs no sync, so a static cache can be graphed."""
    batch, num_keys = flags.shape
    sequences = (flags & START != 0).cumsum(1)
    current = (sequences * (flags & QUERY != 0)).amax(1, keepdim=True)
    is_real = (flags & REAL != 0) & (sequences == current)
    rows = torch.arange(batch + 1, device=flags.device)
    return rows[:-1, None] * (kv_heads * num_keys) + _real_first(is_real), rows, is_real.sum(1)


def as_pages(cache: Tensor) -> Tensor:
    """[B, heads, keys, D] as pages of one key, with no copy. Key j of row b is page
    b * heads * keys + j; the pages between are overlapping views that no table names.
    """
    batch, heads, keys, size = cache.shape
    pages = (batch - 1) * heads * keys + keys
    return cache.contiguous().as_strided((pages, 1, heads, size), (size, size, keys * size, 1))


class Packed(NamedTuple):
    """The orders put real tokens first, and are None if all are real."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    query_order: Any = None
    query_places: Any = None
    key_order: Any = None


def packed_layout(
    flags: Tensor, position_ids: Tensor | None, cu_seqlens: Tensor | None, num_queries: int
) -> Packed:
    """Without `cu_seqlens`, it reads the number of sequences on the host."""
    is_real, is_query = flags & REAL != 0, flags & QUERY != 0
    query_slots = _real_first(is_query)[:, :num_queries]
    is_real_query = is_real.gather(1, query_slots)
    if cu_seqlens is not None:
        if flags.shape != (1, num_queries):
            raise NotImplementedError(
                "fusedops honours cu_seq_lens_q only for one row, with no past"
            )
        starts = cu_seqlens[:-1]
    else:
        is_start = flags & START != 0
        if position_ids is not None and position_ids.ndim == 2:
            # transformers finds packed sequences only without a cache, and not in every model.
            # The first token goes on from whatever is cached, as it does there.
            restarts = (position_ids == 0) & is_real_query & (is_real_query.cumsum(1) > 1)
            is_start = is_start | torch.zeros_like(is_start).scatter(1, query_slots, restarts)
        starts = F.pad(is_start[:, 1:], (1, 0), value=True).flatten().nonzero()[:, 0]

    def boundaries(is_counted: Tensor) -> Tensor:
        counts = F.pad(is_counted.flatten().cumsum(0), (1, 0))
        return torch.cat([counts[starts], counts[-1:]]).int()

    layout = Packed(boundaries(is_real & is_query), boundaries(is_real))
    if not torch.compiler.is_compiling() and is_real.all():
        return layout
    order = _real_first(is_real_query.flatten())
    return Packed(*layout[:2], order, order.argsort(), _real_first(is_real.flatten()))
