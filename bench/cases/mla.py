"""MLA decode at DeepSeek-V3's sizes. With eight-way tensor parallelism a rank has 16 heads."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

import fusedops
from bench.case import Case, Settings
from bench.cases.attention_peers import unpaged
from fusedops.devtools.inputs import Inputs, MlaBatch, PagedBatch
from fusedops.devtools.shapes import ModelShape
from fusedops.devtools.timing import Call

_SCALE = 192**-0.5
_PAGE_SIZE = 64


def mla_cases(settings: Settings, model: ModelShape) -> Iterator[Case]:
    (batch,), (keys,) = settings.sizes(128), settings.sizes(4096)
    for heads in settings.sizes(16, 32, 64, 128):
        yield _decode(model.with_latent_heads(heads), batch, keys, is_fp8=False)
    yield _decode(model.with_latent_heads(16), batch, keys, is_fp8=True)


def _decode(model: ModelShape, batch: int, keys: int, is_fp8: bool) -> Case:
    latent_dim, heads = model.latent_dims[0], model.q_heads

    def make_batch(make: Inputs) -> PagedBatch:
        paged = make.paged_batch(model, [1] * batch, [keys] * batch, _PAGE_SIZE)
        return paged.with_fp8_cache() if is_fp8 else paged

    def ours(paged: PagedBatch) -> Call:
        mla = MlaBatch.of(paged, model.latent_dims)
        return partial(fusedops.mla_attention, *mla, scale=_SCALE, causal=True)

    peers = {"sdpa": partial(_sdpa, latent_dim), "flashinfer": partial(_flashinfer, model)}
    cache_bytes = keys * model.head_dim * (1 if is_fp8 else 2)
    return Case(
        f"mla_attention/{heads}-heads/decode{'-fp8' * is_fp8}",
        batch,
        make_batch,
        ours,
        {} if is_fp8 else peers,
        flops=2 * batch * keys * heads * (model.head_dim + latent_dim),
        nbytes=batch * (cache_bytes + 2 * heads * (model.head_dim + latent_dim)),
    )


def _sdpa(latent_dim: int, paged: PagedBatch) -> Call:
    """The heads are passed as queries of one head, so that it too can read each key once."""
    k = unpaged(paged).k.view(len(paged.q), 1, -1, paged.q.shape[2])
    q, v = paged.q[:, None], k[..., :latent_dim]
    return lambda: F.scaled_dot_product_attention(q, k, v, scale=_SCALE)[:, 0]


def _flashinfer(model: ModelShape, paged: PagedBatch) -> Call:
    import flashinfer

    mla, table, dtype = MlaBatch.of(paged, model.latent_dims), paged.page_table, paged.q.dtype
    workspace = torch.zeros(256 * 2**20, dtype=torch.uint8, device=table.device)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
    wrapper.plan(
        mla.cu_seqlens_q, mla.cu_seqlens_q * table.shape[1], table.flatten(), mla.seqlens_k,
        model.q_heads, *model.latent_dims, _PAGE_SIZE, False, _SCALE, dtype, dtype,
    )  # fmt: skip
    return partial(wrapper.run, *mla[:4])
