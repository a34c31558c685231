"""Causal attention: prefill, decode, and ragged batches from a request trace."""

from collections.abc import Iterator, Sequence
from functools import partial

import fusedops
from bench.case import Case, Settings
from bench.cases.attention_peers import contiguous_peers, flashinfer
from bench.cases.streaming import cache_cases
from fusedops.devtools.shapes import LLAMA_3_8B, LLAMA_3_70B, QWEN3_30B_A3B, ModelShape

Lengths = Sequence[tuple[int, int]]  # queries and keys


def cases(settings: Settings) -> Iterator[Case]:
    for model in settings.models(LLAMA_3_8B, QWEN3_30B_A3B, LLAMA_3_70B):
        # The others differ only in their head counts, and get the first size of each series.
        sizes = settings.sizes if model is LLAMA_3_8B else lambda *all: settings.sizes(all[0])
        for size in sizes(8192, 1024):
            yield _paged(model, "prefill-pages-of-128", size, [(size, size)], page_size=128)
            yield _paged(model, "prefill", size, [(size, size)])
        for size in sizes(131072, 8192):
            yield _paged(model, "decode-one-request", size, [(1, size)])
        for size in sizes(128, 16):
            yield _paged(model, "decode-2k-keys", size, [(1, *settings.sizes(2048))] * size)
        for size in sizes(256, 64):
            yield _paged(model, "trace-decode", size, settings.trace.decoding(size))
            yield _paged(model, "trace-mixed", size, settings.trace.mixed(size))
    yield from cache_cases(settings)


def _cost(model: ModelShape, lengths: Lengths) -> tuple[int, int]:
    """FLOPs for the scores under the causal mask, and bytes for reading and writing once."""
    scores = sum(len_q * len_k - len_q * (len_q - 1) // 2 for len_q, len_k in lengths)
    heads = sum(len_q * model.q_heads + len_k * model.kv_heads for len_q, len_k in lengths)
    return 4 * scores * model.q_heads * model.head_dim, 4 * heads * model.head_dim


def _paged(model: ModelShape, label: str, size: int, lengths: Lengths, page_size: int = 16) -> Case:
    q_lengths, k_lengths = zip(*lengths, strict=True)
    return Case(
        f"paged_attention/{model.name}/{label}",
        size,
        lambda make: make.paged_batch(model, q_lengths, k_lengths, page_size),
        lambda batch: partial(fusedops.paged_attention, *batch, causal=True),
        {**contiguous_peers(), "flashinfer": flashinfer},
        *_cost(model, lengths),
    )
