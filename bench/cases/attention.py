"""Causal attention: prefill, decode, and ragged batches from a request trace."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial

import fusedops
from bench.case import OURS, Case, Implementation, Settings
from bench.cases.attention_peers import PackedBatch, contiguous_peers, flashinfer
from bench.cases.mla import mla_cases
from bench.cases.peers import on_tensors
from bench.cases.streaming import cache_cases
from fusedops import AttentionPlan
from fusedops.devtools.inputs import Inputs, PagedBatch
from fusedops.devtools.shapes import (
    GEMMA_3_12B,
    LLAMA_3_2_1B,
    LLAMA_3_8B,
    LLAMA_3_70B,
    QWEN3_30B_A3B,
    ModelShape,
)
from fusedops.devtools.timing import Call

Lengths = Sequence[tuple[int, int]]  # queries and keys


def cases(settings: Settings) -> Iterator[Case]:
    for model in settings.models(LLAMA_3_8B, QWEN3_30B_A3B, LLAMA_3_70B):
        yield from _series(settings, model, shrink=1)
        if model is LLAMA_3_8B or settings.smoke:
            yield from mla_cases(settings, model)
            for size in settings.sizes(256):
                yield _planning("trace-decode", settings.trace.decoding(size))
                yield _planning("trace-mixed", settings.trace.mixed(size))
        if model is LLAMA_3_8B:
            yield _packed(model, "deterministic-train", 8192, [8192], True, batch_invariant=True)
            for other_head_size in (GEMMA_3_12B, LLAMA_3_2_1B):
                yield _packed(other_head_size, "prefill", 8192, [8192], train=False)
                yield _packed(other_head_size, "prefill-train", 8192, [8192], train=True)
    yield from cache_cases(settings)
    if not settings.smoke:
        yield from _series(settings, LLAMA_3_8B, shrink=4)


def _series(settings: Settings, model: ModelShape, shrink: int) -> Iterator[Case]:
    """One size of each."""
    prompt, context, few, many, tokens = (
        settings.sizes(size // shrink)[0] for size in (8192, 131072, 128, 256, 16384)
    )
    prefix, sharers = (128, 3) if settings.smoke else (4096 // shrink, 32)
    yield _packed(model, "prefill", prompt, [prompt], train=False)
    yield _packed(model, "prefill-train", prompt, [prompt], train=True)
    decoding = [(1, settings.sizes(2048)[0])] * few
    yield _paged(model, "decode-2k-keys", few, decoding)
    yield _fp8_decode(model, decoding)
    yield _paged(model, "decode-one-request", context, [(1, context)])
    yield _paged(model, "trace-mixed", many, settings.trace.mixed(many), planned=True)
    lengths = [(1, prefix + 32)] * sharers
    yield _paged(model, "shared-prefix", prefix, lengths, planned=True, shared_keys=prefix)
    yield _paged(model, "prefill-pages-of-128", prompt, [(prompt, prompt)], page_size=128)
    yield _paged(model, "prefill", prompt, [(prompt, prompt)])
    yield _paged(model, "planned-prefill", prompt, [(prompt // 4, prompt)], planned=True)
    yield _paged(model, "trace-decode", many, settings.trace.decoding(many), planned=True)
    yield _packed(model, "trace-train", tokens, settings.trace.prompts(tokens), train=True)


def _cost(model: ModelShape, lengths: Lengths) -> tuple[int, int]:
    """FLOPs for the scores under the causal mask, and bytes for reading and writing once."""
    scores = sum(len_q * len_k - len_q * (len_q - 1) // 2 for len_q, len_k in lengths)
    heads = sum(len_q * model.q_heads + len_k * model.kv_heads for len_q, len_k in lengths)
    return 4 * scores * model.q_heads * model.head_dim, 4 * heads * model.head_dim


def _packed(
    model: ModelShape,
    label: str,
    size: int,
    lengths: list[int],
    train: bool,
    batch_invariant: bool = False,
) -> Case:
    def make_batch(make: Inputs) -> PackedBatch:
        counts = model.q_heads, model.kv_heads, model.kv_heads
        q, k, v = (make.normal(sum(lengths), count, model.head_dim) for count in counts)
        return PackedBatch(q, k, v, make.boundaries(lengths), make.boundaries(lengths))

    flops, nbytes = _cost(model, [(length, length) for length in lengths])
    return Case(
        f"packed_attention/{model.name}/{label}",
        size,
        make_batch,
        on_tensors(
            partial(fusedops.packed_attention, causal=True, batch_invariant=batch_invariant), train
        ),
        contiguous_peers(train),
        # Backward counts as five GEMMs to forward's two, as in FlashAttention's papers.
        flops * 7 // 2 if train else flops,
        nbytes * 3 if train else nbytes,
    )


def _fp8_decode(model: ModelShape, lengths: Lengths) -> Case:
    case = _paged(model, "decode-2k-keys-fp8", len(lengths), lengths)
    cached_values = 2 * sum(len_k for _, len_k in lengths) * model.kv_heads * model.head_dim
    return dataclasses.replace(
        case,
        make=lambda make: (case.make(make)[0].with_fp8_cache(), None),
        peers={"flashinfer": case.peers["flashinfer"]},
        nbytes=case.nbytes - cached_values,
    )


def _paged(
    model: ModelShape,
    label: str,
    size: int,
    lengths: Lengths,
    page_size: int = 16,
    planned: bool = False,
    shared_keys: int = 0,
) -> Case:
    """A plan is made once per step for all layers, so it is timed apart."""
    q_lengths, k_lengths = zip(*lengths, strict=True)

    def make_batch(make: Inputs) -> tuple[PagedBatch, AttentionPlan | None]:
        batch = make.paged_batch(model, q_lengths, k_lengths, page_size, shared_keys)
        return batch, make.plan(batch) if planned else None

    def attend(batch: PagedBatch, plan: AttentionPlan | None = None) -> Call:
        return partial(fusedops.paged_attention, *batch, causal=True, plan=plan)

    def without_plan(peer: Implementation) -> Implementation:
        return lambda inputs: peer(inputs[0])

    peers = {**contiguous_peers(), "flashinfer": flashinfer}
    if planned:
        peers[f"{OURS}, unplanned"] = attend
    flops, nbytes = _cost(model, lengths)
    return Case(
        f"paged_attention/{model.name}/{label}",
        size,
        make_batch,
        lambda inputs: attend(*inputs),
        {name: without_plan(peer) for name, peer in peers.items()},
        flops,
        nbytes - 4 * (len(lengths) - 1) * shared_keys * model.kv_heads * model.head_dim,
    )


def _planning(label: str, lengths: Lengths) -> Case:
    """On the host, from CPU tensors to a plan on the device."""
    q_lengths, k_lengths = zip(*lengths, strict=True)

    def make_planner(make: Inputs) -> Call:
        # The tables are all that planning reads, so the batch needs no memory.
        batches = Inputs("meta")
        batch = batches.paged_batch(LLAMA_3_8B, q_lengths, k_lengths, 16)
        batches.device = make.device
        return partial(batches.plan, batch)

    return Case(
        f"plan_attention/{label}", len(lengths), make_planner, lambda plan: plan, on_host=True
    )
