"""One call of each op in each of its shape classes, at a model's shapes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.activation.ops import swiglu
from fusedops.attention.ops import (
    append_kv,
    merge_attention,
    mla_attention,
    norm_rope_append,
    packed_attention,
    paged_attention,
    rope,
)
from fusedops.comm.ops import all_reduce_rms_norm, copy_to_ranks
from fusedops.devtools.inputs import Inputs, MlaBatch, PagedBatch
from fusedops.devtools.shapes import LLAMA_3_8B, MODELS, QWEN3_30B_A3B, ModelShape
from fusedops.dora.ops import dora_compose, dora_norm
from fusedops.gemm.ops import (
    gated_linear,
    norm_quantize,
    quantize_activation,
    quantize_weight,
    quantized_linear,
    swiglu_quantize,
    w4a4_linear,
)
from fusedops.loss.ops import linear_cross_entropy, linear_logits, linear_logprobs
from fusedops.moe.ops import expert_parallel_moe, fused_moe, grouped_gemm, route
from fusedops.norm.ops import add_rms_norm, rms_norm
from fusedops.recurrent.ops import (
    causal_conv1d,
    causal_conv1d_decode,
    gated_delta_rule,
    gated_delta_rule_decode,
    gated_rms_norm,
)
from fusedops.runtime.checks import check_choice
from fusedops.sampling.ops import sample

Call = Callable[[], Any]

# In order of importance.
FAMILIES = {
    "attention": (
        "paged_attention",
        "packed_attention",
        "mla_attention",
        "merge_attention",
        "rope",
        "append_kv",
    ),
    "moe": ("route", "grouped_gemm", "fused_moe"),
    "gemm": ("quantize_activation", "w4a4_linear", "quantized_linear", "gated_linear"),
    "loss": ("linear_cross_entropy", "linear_logprobs", "linear_logits"),
    "dora": ("dora_norm", "dora_compose"),
    "recurrent": (
        "gated_delta_rule",
        "gated_delta_rule_decode",
        "causal_conv1d",
        "causal_conv1d_decode",
        "gated_rms_norm",
    ),
    "norm": ("rms_norm", "add_rms_norm"),
    "activation": ("swiglu",),
    "sampling": ("sample",),
    "comm": ("all_reduce_rms_norm", "expert_parallel_moe"),
}


@dataclass(frozen=True)
class Workload:
    op: str  # the public function
    model: ModelShape
    case: str
    prepare: Callable[[Inputs], Call]
    rows: int = 4096  # that tiles must cover: the tokens, a sequence's query rows, or an expert's

    @property
    def family(self) -> str:
        return next(family for family, ops in FAMILIES.items() if self.op in ops)

    @property
    def is_quantized(self) -> bool:
        """Whether it rounds activations, or keeps a KV cache in fp8."""
        is_quantized_gemm = self.family == "gemm" and self.op != "gated_linear"
        return is_quantized_gemm or self.case.endswith(("fp8", "w4a8"))

    @property
    def name(self) -> str:
        return f"{self.op}/{self.model.name}/{self.case}"


def workloads(model: ModelShape) -> list[Workload]:
    groups = [
        _attention,
        _latent_attention,
        *[_experts] * bool(model.num_experts),
        _quantized,
        _other_formats,
        _gated,
        _lm_head,
        _dora,
        _linear_attention,
        _streaming,
        _between_ranks,
        *[_expert_parallel] * bool(model.num_experts),
    ]
    return [workload for group in groups for workload in group(model)]


def select_workloads(
    shapes: Sequence[str] | None, families: Sequence[str] | None
) -> list[Workload]:
    for shape in shapes or ():
        check_choice("shape", shape, MODELS)
    for family in families or ():
        check_choice("family", family, FAMILIES)
    models = [MODELS[shape] for shape in shapes] if shapes else [LLAMA_3_8B, QWEN3_30B_A3B]
    every = (workload for model in models for workload in workloads(model))
    return [workload for workload in every if workload.family in (families or FAMILIES)]


class Trained(NamedTuple):
    outputs: tuple[Tensor, ...]
    grads: tuple[Tensor, ...]


def with_backward(function: Callable[..., Any], *leaves: Tensor) -> Call:
    """Forward and backward. The outputs stand in for their own gradients."""
    leaves = tuple(leaf.requires_grad_() for leaf in leaves)

    def call() -> Trained:
        result = function(*leaves)
        results = result if isinstance(result, tuple) else (result,)
        outputs = [tensor for tensor in results if tensor.requires_grad]
        grads = torch.autograd.grad(outputs, leaves, [output.detach() for output in outputs])
        return Trained(tuple(output.detach() for output in outputs), grads)

    return call


def _scaled(model: ModelShape, size: int) -> int:
    return min(size, model.max_length)


def _streaming(model: ModelShape) -> Iterator[Workload]:
    tokens, hidden, head_dim = _scaled(model, 4096), model.hidden, model.head_dim

    def norm(make: Inputs) -> Call:
        return with_backward(rms_norm, make.normal(tokens, hidden), make.normal(hidden))

    def add_norm(make: Inputs) -> Call:
        x, residual = make.normal(tokens, hidden), make.normal(tokens, hidden)
        return with_backward(add_rms_norm, x, residual, make.normal(hidden))

    def wide_norm(make: Inputs) -> Call:
        x, residual = (make.normal(_scaled(model, 4096) // 8, 20480) for _ in range(2))
        return with_backward(add_rms_norm, x, residual, make.normal(20480))

    def activation(name: str, make: Inputs) -> Call:
        gated = partial(swiglu, activation=name)
        return with_backward(gated, make.normal(tokens, 2 * model.intermediate))

    def heads(make: Inputs) -> tuple[Tensor, ...]:
        counts = [model.q_heads, model.kv_heads, model.kv_heads]
        return make.normal(tokens, sum(counts), head_dim).split(counts, dim=1)

    def caches(make: Inputs) -> tuple[Tensor, ...]:
        return make.normal(2, tokens // 16 + 2, 16, model.kv_heads, head_dim).unbind()

    def rotation(make: Inputs) -> Call:
        cos, sin = make.rope_tables(tokens, head_dim)
        rotate = partial(rope, positions=make.indices(range(tokens)), cos=cos, sin=sin)
        return with_backward(rotate, *(part.detach() for part in heads(make)[:2]))

    def append(make: Inputs) -> Call:
        written = caches(make)
        tensors = (*heads(make)[1:], *written, make.indices(range(tokens)))

        def call() -> tuple[Tensor, ...]:
            append_kv(*tensors)
            return written

        return call

    def fused_append(make: Inputs) -> Call:
        index, written = make.indices(range(tokens)), caches(make)
        weight = make.normal(head_dim) if model.qk_norm else None
        tensors = (*heads(make), *written, index, index, *make.rope_tables(tokens, head_dim))
        return lambda: (norm_rope_append(*tensors, q_weight=weight, k_weight=weight), *written)

    def sampling(make: Inputs) -> Call:
        return partial(sample, *make.sampling(_scaled(model, 256), model.vocab, 50, 0.9))

    yield Workload("sample", model, "top-k-and-top-p", sampling)
    yield Workload("rms_norm", model, "train", norm)
    yield Workload("add_rms_norm", model, "train", add_norm)
    yield Workload("add_rms_norm", model, "train-wide-rows", wide_norm)
    yield Workload("swiglu", model, "train", partial(activation, "silu"))
    yield Workload("swiglu", model, "train-gelu", partial(activation, "gelu_tanh"))
    yield Workload("rope", model, "train", rotation)
    yield Workload("append_kv", model, "prefill", append)
    yield Workload("append_kv", model, "with-norm-and-rope", fused_append)


def _attention(model: ModelShape) -> Iterator[Workload]:
    group, tokens = model.q_heads // model.kv_heads, _scaled(model, 4096)

    def batch_of(count: int, len_q: int, len_k: int, page_size: int, make: Inputs) -> PagedBatch:
        count = min(count, model.max_sequences)
        lengths = [_scaled(model, len_q)] * count, [_scaled(model, len_k)] * count
        return make.paged_batch(model, *lengths, page_size)

    def paged(sizes: tuple[int, int, int, int], planned: bool, make: Inputs) -> Call:
        batch = batch_of(*sizes, make)
        return partial(
            paged_attention, *batch, causal=True, plan=make.plan(batch) if planned else None
        )

    def fp8_decode(make: Inputs) -> Call:
        batch = batch_of(128, 1, 2048, 16, make).with_fp8_cache()
        return partial(paged_attention, *batch, causal=True)

    def paged_training(make: Inputs) -> Call:
        batch = batch_of(4, 1024, 2048, 16, make)
        indices: dict[str, Any] = dict(zip(batch._fields[3:], batch[3:], strict=True))
        return with_backward(partial(paged_attention, **indices, causal=True), *batch[:3])

    def frozen_cache_training(make: Inputs) -> Call:
        q, *rest = batch_of(4, 256, 1024, 16, make)
        return with_backward(lambda q: paged_attention(q, *rest, causal=True), q)

    def packed_training(is_deterministic: bool, make: Inputs) -> Call:
        attend = partial(
            packed_attention,
            cu_seqlens_q=make.boundaries([tokens]),
            causal=True,
            batch_invariant=is_deterministic,
        )
        counts = model.q_heads, model.kv_heads, model.kv_heads
        return with_backward(attend, *(make.normal(tokens, n, model.head_dim) for n in counts))

    def merge(make: Inputs) -> Call:
        out = partial(make.normal, tokens, model.q_heads, model.head_dim)
        lse = partial(make.normal, tokens, model.q_heads, dtype=torch.float32)
        return with_backward(merge_attention, out(), lse(), out(), lse())

    # The tuner goes in this order.
    yield Workload("packed_attention", model, "train", partial(packed_training, False))
    # Sequences, queries, keys and the page size.
    for case, sizes, planned in (
        ("prefill", (1, 4096, 4096, 16), False),
        ("prefill-pages-of-128", (1, 4096, 4096, 128), False),
        ("decode", (128, 1, 2048, 16), False),
        ("decode-split", (1, 1, 32768, 16), False),
        ("short-chunks", (64, 8, 2048, 16), False),
        ("planned-decode", (128, 1, 2048, 16), True),
        ("planned-short-chunks", (64, 8, 2048, 16), True),
        ("planned-prefill", (4, 512, 2048, 16), True),
    ):
        yield Workload(
            "paged_attention", model, case, partial(paged, sizes, planned), sizes[1] * group
        )
    yield Workload("paged_attention", model, "decode-fp8", fp8_decode, group)
    yield Workload("packed_attention", model, "train-deterministic", partial(packed_training, True))
    yield Workload("paged_attention", model, "train", paged_training)
    yield Workload("paged_attention", model, "train-frozen-cache", frozen_cache_training)
    yield Workload("merge_attention", model, "train", merge)


def _latent_attention(model: ModelShape) -> Iterator[Workload]:
    count = min(128, model.max_sequences)

    def decode(case: str, heads: int, make: Inputs) -> Call:
        lengths = [1] * count, [_scaled(model, 2048)] * count
        batch = make.paged_batch(model.with_latent_heads(heads), *lengths, 16)
        plan = make.plan(batch) if case.startswith("planned") else None
        mla = MlaBatch.of(batch.with_fp8_cache() if "fp8" in case else batch, model.latent_dims)
        return partial(mla_attention, *mla, scale=192**-0.5, causal=True, plan=plan)

    cases = {"decode": 16, "planned-decode": 16, "decode-fp8": 16, "decode-32-heads": 32}
    cases["planned-decode-128-heads"] = 128
    for case, heads in cases.items():
        yield Workload("mla_attention", model, case, partial(decode, case, heads), heads)


def _gpt_oss_moe(
    ids: Tensor,
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor,
    down_bias: Tensor,
) -> Tensor:
    return fused_moe(
        x, w_gate_up, w_down, weights, ids, activation="gpt_oss", interleaved=True,
        gate_up_bias=gate_up_bias, down_bias=down_bias,
    )  # fmt: skip


def _lora_moe(experts: Any, ids: Tensor, x: Tensor, weights: Tensor, *factors: Any) -> Tensor:
    lora: Any = {"gate_up_lora": factors[:2], "down_lora": factors[2:]}
    return fused_moe(x, experts[0], experts[1], weights, ids, act_bits=16, **lora)


def _experts(model: ModelShape) -> Iterator[Workload]:
    count, hidden, width = model.num_experts, model.hidden, model.intermediate

    def routing(make: Inputs) -> Call:
        logits = make.normal(_scaled(model, 4096), count)
        return with_backward(partial(route, top_k=model.top_k), logits)

    def gemm(make: Inputs) -> Call:
        rows = _scaled(model, 512)
        offsets = make.boundaries([rows] * count)[1:].clone()
        x, w = make.normal(rows * count, hidden), make.weight(count, width, hidden)
        return with_backward(partial(grouped_gemm, offsets=offsets), x, w)

    def layer(tokens: int, form: str, make: Inputs) -> Call:
        tokens = _scaled(model, tokens)
        weights, ids = make.routing(tokens, model)
        x = make.normal(tokens, hidden)
        experts = make.weight(count, 2 * width, hidden), make.weight(count, hidden, width)
        if form == "train":
            return with_backward(partial(fused_moe, ids=ids), x, *experts, weights)
        if form.startswith("lora"):
            frozen = [quantize_weight(w, format="mxfp4") if form != "lora" else w for w in experts]
            shapes = (16, hidden), (2 * width, 16), (16, width), (hidden, 16)
            factors = (make.weight(count, *shape) for shape in shapes)
            return with_backward(partial(_lora_moe, frozen, ids), x, weights, *factors)
        if form == "gpt-oss":
            biases = make.normal(count, 2 * width), make.normal(count, hidden)
            transposed = (w.mT.contiguous().mT for w in experts)
            return with_backward(partial(_gpt_oss_moe, ids), x, *transposed, weights, *biases)
        if form == "w4a8":
            # With 4 bits, a rounding of the activation could tip a code, and no two runs agree.
            gate_up, down = map(quantize_weight, experts)
            return partial(fused_moe, x, gate_up, down, weights, ids, act_bits=8)
        if form == "mxfp4":
            first, second = (quantize_weight(w, format=form) for w in experts)
            return with_backward(lambda x, w: fused_moe(x, first, second, w, ids), x, weights)
        return partial(fused_moe, x, *experts, weights, ids)

    # The tuner goes in this order. An expert's share of 16 or 32 rows gets a tile of twice that.
    sizes = 8192, 1, *(share * count // model.top_k for share in (16, 32))
    forms = [*((tokens, "forward") for tokens in sizes), (8192, "train"), (8192, "gpt-oss")]
    forms += [(8192, "lora"), (512, "lora-mxfp4")]
    for tokens, form in (*forms, (16, "w4a8"), (8192, "w4a8"), (16, "mxfp4")):
        rows = max(1, tokens * model.top_k // count)
        yield Workload(
            "fused_moe", model, f"{tokens}-tokens-{form}", partial(layer, tokens, form), rows
        )
    yield Workload("grouped_gemm", model, "train", gemm, 512)
    yield Workload("route", model, "train", routing)


def _quantized(model: ModelShape) -> Iterator[Workload]:
    attention_out = (model.hidden, model.q_heads * model.head_dim)
    down = attention_out if model.num_experts else (model.hidden, model.intermediate)

    def quantizer(producer: str, make: Inputs) -> Call:
        tokens, k = _scaled(model, 4096), model.hidden if producer == "norm" else down[1]
        weight = quantize_weight(make.weight(1, k))
        # Dequantized, and in 8 bits after a producer, so that one tipped code is no disagreement.
        if producer == "norm":
            args = make.normal(tokens, k), make.normal(tokens, k), make.normal(k), 1e-6
            return lambda: norm_quantize(*args, weight, 8)[0].dequantize()
        if producer == "swiglu":
            both = make.normal(tokens, 2 * k)
            return lambda: swiglu_quantize(both, weight, 8).dequantize()
        return partial(quantize_activation, make.normal(tokens, k), weight)

    def linear(tokens: int, scales: str, make: Inputs) -> Call:
        x = make.normal(_scaled(model, tokens), down[1])
        return partial(w4a4_linear, x, quantize_weight(make.weight(*down), scales=scales))

    def training(make: Inputs) -> Call:
        layer = partial(w4a4_linear, weight=quantize_weight(make.weight(*down)))
        return with_backward(layer, make.normal(_scaled(model, 4096), down[1]))

    for producer in ("alone", "norm", "swiglu"):
        yield Workload("quantize_activation", model, producer, partial(quantizer, producer))
    for tokens in (1, 4096, 32, 64, 128):
        yield Workload(
            "w4a4_linear", model, f"{tokens}-tokens", partial(linear, tokens, "integer"), tokens
        )
    for tokens in (16, 4096):
        case = f"{tokens}-tokens-float-scales"
        yield Workload("w4a4_linear", model, case, partial(linear, tokens, "float"), tokens)
    yield Workload("w4a4_linear", model, "train", training)


def _other_formats(model: ModelShape) -> Iterator[Workload]:
    n, k = model.hidden, model.q_heads * model.head_dim

    def linear(tokens: int, act_bits: int, options: dict[str, Any], make: Inputs) -> Call:
        weight, x = quantize_weight(make.weight(n, k), **options), make.normal(tokens, k)
        layer = partial(quantized_linear, weight=weight, act_bits=act_bits)
        if act_bits == 16:
            return with_backward(layer, x) if tokens > 64 else partial(layer, x)
        return lambda: layer(quantize_activation(x, weight, bits=act_bits))

    for name, options, act_bits, sizes in (
        ("uint4", {"format": "uint4"}, 16, (1, 256)),
        ("int4-w4a16", {}, 16, (1,)),
        ("fp8", {"format": "fp8"}, 8, (4096, 1)),
        ("nvfp4", {"format": "nvfp4"}, 4, (4096, 1)),
        ("apex4", {"scales": "float", "group_size": 128}, 4, (4096,)),
    ):
        for tokens in sizes:
            prepare = partial(linear, _scaled(model, tokens), act_bits, options)
            yield Workload("quantized_linear", model, f"{tokens}-tokens-{name}", prepare, tokens)


def _gated(model: ModelShape) -> Iterator[Workload]:
    def layer(tokens: int, make: Inputs) -> Call:
        x = make.normal(_scaled(model, tokens), model.hidden)
        return partial(gated_linear, x, make.weight(2 * model.intermediate, model.hidden))

    for tokens in (1, 32, 64):
        yield Workload("gated_linear", model, f"{tokens}-tokens", partial(layer, tokens), tokens)


def _lm_head(model: ModelShape) -> Iterator[Workload]:
    def operands(tokens: int, make: Inputs) -> tuple[Tensor, Tensor]:
        return make.normal(tokens, model.hidden), make.weight(model.vocab, model.hidden)

    # Where they are only checked, fewer tokens reach the same tiles.
    tokens = 8192 if model.max_length > 8192 else model.max_length // 7

    def cross_entropy(make: Inputs) -> Call:
        loss = partial(linear_cross_entropy, targets=make.targets(tokens, model.vocab))
        return with_backward(loss, *operands(tokens, make))

    def in_chunks(make: Inputs) -> Call:
        # More tokens than one chunk holds. Where they are only checked, a narrow head needs fewer.
        hidden = model.hidden if tokens == 8192 else 32
        count = max(4 * hidden, 300)
        loss = partial(linear_cross_entropy, targets=make.targets(count, model.vocab))
        return with_backward(loss, make.normal(count, hidden), make.weight(model.vocab, hidden))

    def logprobs(make: Inputs) -> Call:
        targets = make.targets(tokens, model.vocab, ignored_share=0.25)

        def head(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            return linear_logprobs(
                x, weight, targets, bias=bias, temperature=0.7, softcap=30.0, return_entropy=True
            )

        return with_backward(head, *operands(tokens, make), make.normal(model.vocab))

    def logits(make: Inputs) -> Call:
        return partial(linear_logits, *operands(min(tokens, 256), make))

    yield Workload("linear_cross_entropy", model, "train", cross_entropy)
    yield Workload("linear_cross_entropy", model, "train-in-chunks", in_chunks)
    yield Workload("linear_logprobs", model, "train-with-every-option", logprobs)
    yield Workload("linear_logits", model, "prompt-logprobs", logits)


def _dora(model: ModelShape) -> Iterator[Workload]:
    tokens, size = _scaled(model, 4096), model.hidden

    def norm(rank: int, is_packed: bool, make: Inputs) -> Call:
        weight, factors = (
            make.weight(size, size),
            (make.weight(rank, size), make.weight(size, rank)),
        )
        return partial(dora_norm, quantize_weight(weight) if is_packed else weight, *factors, 2.0)

    def compose(make: Inputs) -> Call:
        layer = partial(dora_compose, norm=make.normal(size).abs() + 1, bias=make.normal(size))
        outputs = make.normal(tokens, size), make.normal(tokens, size)
        return with_backward(layer, *outputs, make.normal(size))

    yield Workload("dora_norm", model, "rank-384", partial(norm, _scaled(model, 384), False))
    yield Workload("dora_norm", model, "rank-64-packed", partial(norm, 64, True))
    yield Workload("dora_compose", model, "train", compose)


def _linear_attention(model: ModelShape) -> Iterator[Workload]:
    """As in Qwen3.5, whose value heads share half as many key heads."""
    heads, dim = model.q_heads, model.head_dim
    channels, batch = 2 * heads * dim, min(128, model.max_sequences)
    # Where they are only checked, five chunks are enough to reuse each of a pipeline's buffers.
    tokens = 8192 if model.max_length > 8192 else min(model.max_length, 270)

    def delta_rule(by_channel: bool, make: Inputs) -> Call:
        rule = partial(gated_delta_rule, cu_seqlens=make.boundaries([tokens]), normalize_qk=True)
        return with_backward(rule, *make.delta_tokens(tokens, heads // 2, heads, dim, by_channel))

    def delta_decode(make: Inputs) -> Call:
        q, k, v, g, beta = make.delta_tokens(batch, heads // 2, heads, dim)
        pool = make.normal(batch, heads, dim, dim, dtype=torch.float32)
        step = partial(gated_delta_rule_decode, q, k, v, g, beta, pool, make.indices(range(batch)))
        return lambda: (step(normalize_qk=True), pool)

    def conv(make: Inputs) -> Call:
        layer = partial(causal_conv1d, cu_seqlens=make.boundaries([tokens]), activation="silu")
        return with_backward(layer, make.normal(tokens, channels), make.weight(channels, 4))

    def conv_decode(make: Inputs) -> Call:
        inputs = make.normal(batch, channels), make.weight(channels, 4)
        pool = make.normal(batch, 3, channels).mT
        step = partial(causal_conv1d_decode, *inputs, pool, make.indices(range(batch)))
        return lambda: (step(activation="silu"), pool)

    def norm(make: Inputs) -> Call:
        x, gate = make.normal(tokens, heads, dim), make.normal(tokens, heads, dim)
        return with_backward(gated_rms_norm, x, gate, make.normal(dim))

    yield Workload("gated_delta_rule", model, "train", partial(delta_rule, False))
    yield Workload("gated_delta_rule_decode", model, "decode", delta_decode)
    yield Workload("causal_conv1d", model, "train", conv)
    yield Workload("causal_conv1d_decode", model, "decode", conv_decode)
    yield Workload("gated_rms_norm", model, "train", norm)
    yield Workload("gated_delta_rule", model, "train-decay-per-channel", partial(delta_rule, True))


def _between_ranks(model: ModelShape) -> Iterator[Workload]:
    shape = _scaled(model, 1024), model.hidden

    def operands(make: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        return make.normal(*shape), make.normal(*shape), make.normal(model.hidden)

    def exchange(algorithm: str, is_sharded: bool, make: Inputs) -> Call:
        options: dict[str, Any] = {"algorithm": algorithm, "sharded_residual": is_sharded}
        return partial(all_reduce_rms_norm, *operands(make), make.communicator(*shape), **options)

    def training(make: Inputs) -> Call:
        comm = make.communicator(*shape)

        def layer(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            shared = copy_to_ranks(x, comm)
            return all_reduce_rms_norm(shared, residual, weight, comm, algorithm="two_shot")

        return with_backward(layer, *operands(make))

    for case, algorithm, is_sharded in (
        ("one-shot", "one_shot", False),
        ("two-shot", "two_shot", False),
        ("two-shot-sharded", "two_shot", True),
    ):
        yield Workload("all_reduce_rms_norm", model, case, partial(exchange, algorithm, is_sharded))
    yield Workload("all_reduce_rms_norm", model, "train", training)


def _expert_parallel(model: ModelShape) -> Iterator[Workload]:
    tokens, hidden, width = _scaled(model, 128), model.hidden, model.intermediate

    def layer(form: str, make: Inputs) -> Call:
        comm = make.expert_communicator(tokens, model)
        count = model.num_experts // comm.world_size
        experts: Any = make.weight(count, 2 * width, hidden), make.weight(count, hidden, width)
        if form != "floats":
            experts = [quantize_weight(w, format=form) for w in experts]
        arguments: Any = make.normal(tokens, hidden), *experts, *make.routing(tokens, model), comm
        return partial(expert_parallel_moe, *arguments, algorithm="fused", act_bits=16)

    # An expert's rows, if eight ranks bring as many tokens.
    rows = 8 * tokens * model.top_k // model.num_experts
    for form in ("floats", "mxfp4"):
        yield Workload("expert_parallel_moe", model, f"fused-{form}", partial(layer, form), rows)
