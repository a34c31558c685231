"""Turns the key flags of a batch into the page table or `cu_seqlens` of the attention ops."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.integrations.transformers.flags import (
    QUERY,
    REAL,
    START,
    flags_of,
    may_be_packed,
    real_queries,
    true_first,
)
from fusedops.integrations.transformers.packing import Packing, mark_starts
from fusedops.runtime.compat import data_dependent_size, tensor_version

Layout = TypeVar("Layout")


def cached_layout(make_layout: Callable[..., Layout], mask: Tensor, **inputs: object) -> Layout:
    """Compute a layout once per forward pass, by caching it on the mask that all layers share."""
    if torch.compiler.is_compiling():
        # A training graph merges the repeats itself, and checkpointing allows no side effect.
        if torch.is_grad_enabled():
            return make_layout(mask, **inputs)
        traced_mask: Any = mask
        constants = [None if isinstance(x, Tensor) else x for x in inputs.values()]
        if not hasattr(mask, "_fusedops_layout") or traced_mask._fusedops_constants != constants:
            traced_mask._fusedops_constants = constants
            traced_mask._fusedops_layout = make_layout(mask, **inputs)
        return traced_mask._fusedops_layout
    layouts = vars(mask).setdefault("_fusedops_layouts", {})
    key = tuple((id(x), tensor_version(x)) if isinstance(x, Tensor) else x for x in inputs.values())
    if key not in layouts:
        # Holding the inputs keeps their ids from being reused.
        layouts[key] = make_layout(mask, **inputs), inputs
    layout, _ = layouts[key]
    return layout


class DecodeLayout(NamedTuple):
    """The arguments of `paged_attention` for one new token per row, over `as_pages`."""

    page_table: Tensor
    cu_seqlens_q: Tensor
    seqlens_k: Tensor


def decode_layout(mask: Tensor, kv_heads: int) -> DecodeLayout:
    """Build a page table of each row's visible keys, with no host sync, so CUDA graphs work."""
    flags = flags_of(mask)
    batch, num_keys = flags.shape
    sequences = (flags & START != 0).cumsum(1)
    current = (sequences * (flags & QUERY != 0)).amax(1, keepdim=True)
    is_visible = (flags & REAL != 0) & (sequences == current)
    rows = torch.arange(batch + 1, device=flags.device)
    page_table = rows[:-1, None] * (kv_heads * num_keys) + true_first(is_visible)
    return DecodeLayout(page_table, rows, is_visible.sum(1))


def as_pages(cache: Tensor) -> Tensor:
    """View transformers' KV cache [B, Hkv, keys, D] as a paged one of page size 1, with no copy.

    Key j of row b is page b * Hkv * keys + j. The pages between rows overlap, and are never read.
    """
    batch, heads, keys, head_dim = cache.shape
    pages = (batch - 1) * heads * keys + keys
    strides = head_dim, head_dim, keys * head_dim, 1
    return cache.contiguous().as_strided((pages, 1, heads, head_dim), strides)


class Unpadding(NamedTuple):
    """Permutations of the flattened batch that move its padding to the end."""

    query_order: Tensor
    inverse_query_order: Tensor
    key_order: Tensor


class PackedLayout(NamedTuple):
    """The arguments of `packed_attention`, and how to reorder the tokens if there is padding."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    unpadding: Unpadding | None


def packed_layout(
    mask: Tensor,
    num_queries: int,
    position_ids: Tensor | None,
    cu_seqlens: Tensor | None,
    has_chunks: bool,
    why_refused: str | None,
) -> PackedLayout:
    """Find the sequences of a batch, for prefill or training."""
    flags = flags_of(mask)
    batch, num_keys = flags.shape
    if may_be_packed(mask) or cu_seqlens is not None:
        # A model that was loaded with the implementation's name, and not patched, has no hooks.
        flags = mark_starts(flags, num_queries, Packing(position_ids, cu_seqlens, why_refused))
    # Only the last of these has to count the sequences, which takes a host sync.
    if cu_seqlens is not None and not has_chunks:
        starts = cu_seqlens[:-1].to(flags.device).clamp(0, batch * num_keys)
    elif not may_be_packed(mask):
        starts = torch.arange(batch, device=flags.device) * num_keys
    else:
        starts = offsets_of_starts(flags & START != 0)

    def cu_seqlens_of(is_counted: Tensor) -> Tensor:
        counts = F.pad(is_counted.flatten().cumsum(0), (1, 0))
        return torch.cat([counts[starts], counts[-1:]]).int()

    is_real = flags & REAL != 0
    unpadding = None
    if torch.compiler.is_compiling() or not is_real.all():
        order = true_first(real_queries(flags, num_queries).flatten())
        unpadding = Unpadding(order, order.argsort(), true_first(is_real.flatten()))
    is_real_query = is_real & (flags & QUERY != 0)
    return PackedLayout(cu_seqlens_of(is_real_query), cu_seqlens_of(is_real), unpadding)


def offsets_of_starts(is_start: Tensor) -> Tensor:
    """Return where in the flattened batch [B, T] a row or a packed sequence starts."""
    return _nonzero(F.pad(is_start[:, 1:], (1, 0), value=True).flatten())


@torch.library.custom_op(
    "fusedops_transformers::nonzero", mutates_args=(), tags=torch.Tag.cudagraph_unsafe
)
def _nonzero(is_start: Tensor) -> Tensor:
    """`torch.nonzero` of a vector, as an op of our own, at which `torch.compile` doesn't break."""
    return is_start.nonzero().flatten()


@_nonzero.register_fake
def _fake_nonzero(is_start: Tensor) -> Tensor:
    return is_start.new_empty(data_dependent_size(minimum=1), dtype=torch.int64)
