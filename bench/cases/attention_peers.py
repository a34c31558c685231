"""Other people's causal attention. Those that can't read pages get contiguous keys for free."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench.case import Implementation, Unavailable
from bench.cases.peers import compiled, need_gpu, on_tensors
from fusedops.devtools.inputs import PagedBatch
from fusedops.devtools.timing import Call

FLASH_ATTENTION_3 = "fa3-fwd (a third party's build)"

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class PackedBatch(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor

    @property
    def lengths(self) -> tuple[list[int], list[int]]:
        return self.cu_seqlens_q.diff().tolist(), self.cu_seqlens_k.diff().tolist()


def unpaged(batch: PagedBatch) -> PackedBatch:
    page_size = batch.k_cache.shape[1]
    keys = torch.arange(batch.page_table.shape[1] * page_size, device=batch.q.device)
    slots = batch.page_table[:, keys // page_size] * page_size + keys % page_size
    slots = slots[keys < batch.seqlens_k[:, None]]
    k, v = (cache.flatten(0, 1)[slots] for cache in (batch.k_cache, batch.v_cache))
    return PackedBatch(
        batch.q, k, v, batch.cu_seqlens_q, F.pad(batch.seqlens_k.cumsum(0), (1, 0)).int()
    )


def contiguous_peers(train: bool = False) -> dict[str, Implementation]:
    def prepare(peer: Callable[[PackedBatch], Attend], batch: PackedBatch | PagedBatch) -> Call:
        packed = unpaged(batch) if isinstance(batch, PagedBatch) else batch
        return on_tensors(peer(packed), train)(packed[:3])

    peers: dict[str, Callable[[PackedBatch], Attend]] = {
        "sdpa-cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "sdpa-flash-attention-2": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
        "torch-varlen": _varlen,
        "flex-attention": _flex,
    }
    if not train:
        peers[FLASH_ATTENTION_3] = _fa3
    return {name: partial(prepare, peer) for name, peer in peers.items()}


def _sdpa(backend: SDPBackend, batch: PackedBatch) -> Attend:
    q_lengths, k_lengths = batch.lengths
    # Its causal mask aligns top-left, which is ours only for a whole prompt.
    if len(set(q_lengths)) > 1 or len(set(k_lengths)) > 1 or q_lengths[0] not in (1, k_lengths[0]):
        raise Unavailable("takes no ragged batch")
    if backend == SDPBackend.CUDNN_ATTENTION:
        need_gpu(batch.q)

    def attend(*tensors: Tensor) -> Tensor:
        q, k, v = (x.unflatten(0, (len(q_lengths), -1)).transpose(1, 2) for x in tensors)
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(
                q, k, v, is_causal=q_lengths[0] > 1, enable_gqa=True
            )
        return out.transpose(1, 2)

    return attend


def _varlen(batch: PackedBatch) -> Attend:
    """The FlashAttention-2 op behind `varlen_attn`, which in torch 2.11 refuses grouped heads."""
    need_gpu(batch.q)
    sizes = (*batch[3:], *map(max, batch.lengths))
    return lambda *qkv: torch.ops.aten._flash_attention_forward(*qkv, *sizes, 0.0, True, False)[0]


def _fa3(batch: PackedBatch) -> Attend:
    from fa3_fwd_interface import flash_attn_varlen_func

    sizes = (*batch[3:], *map(max, batch.lengths))
    # No split count asks it to choose one.
    return lambda *qkv: flash_attn_varlen_func(*qkv, *sizes, causal=True, num_splits=0)


def _flex(batch: PackedBatch) -> Attend:
    need_gpu(batch.q)
    owners = torch.repeat_interleave(batch.cu_seqlens_q.diff())
    rows = torch.arange(len(owners), device=owners.device)
    first_key = batch.cu_seqlens_k[owners]
    last_key = batch.cu_seqlens_k[owners + 1] - batch.cu_seqlens_q[owners + 1] + rows
    # Masks are evaluated on whole blocks of 128 rows.
    first_key, last_key = (F.pad(bound, (0, 128)) for bound in (first_key, last_key))

    def is_visible(sequence: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (key >= first_key[row]) & (key <= last_key[row])

    mask = create_block_mask(is_visible, None, None, len(batch.q), len(batch.k), batch.q.device)

    def attend(*tensors: Tensor) -> Tensor:
        q, k, v = (x[None].transpose(1, 2) for x in tensors)
        return compiled(flex_attention)(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)

    return attend


def flashinfer(batch: PagedBatch) -> Call:
    import flashinfer

    _, page_size, kv_heads, head_dim = batch.k_cache.shape
    counts = (batch.seqlens_k + page_size - 1) // page_size
    in_use = torch.arange(batch.page_table.shape[1], device=counts.device) < counts[:, None]
    pages = (
        F.pad(counts.cumsum(0), (1, 0)).int(),
        batch.page_table[in_use],
        (batch.seqlens_k - 1) % page_size + 1,
    )
    sizes = (batch.q.shape[1], kv_heads, head_dim, page_size)
    workspace = torch.zeros(256 * 2**20, dtype=torch.uint8, device=counts.device)
    wrapper: Any
    if len(batch.q) == len(counts):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(*pages, *sizes, q_data_type=batch.q.dtype, kv_data_type=batch.k_cache.dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(batch.cu_seqlens_q, *pages, *sizes, causal=True, q_data_type=batch.q.dtype)
    return partial(wrapper.run, batch.q, (batch.k_cache, batch.v_cache))
