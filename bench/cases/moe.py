"""The expert layer, from ids or from the router's logits to its output."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from bench.case import OURS, Case, Settings, Unavailable
from bench.cases.gemm import QUANTIZATION_NOISE
from bench.cases.peers import compiled, on_tensors
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import MIXTRAL_8X7B, QWEN3_30B_A3B, ModelShape
from fusedops.devtools.timing import Call
from fusedops.runtime.trials import forced_verdict

_MOST_GATHERED_BYTES = 16 * 2**30


def cases(settings: Settings) -> Iterator[Case]:
    models = settings.models(QWEN3_30B_A3B, MIXTRAL_8X7B)
    # First the rows that have targets, in case time runs out.
    for model in models:
        for train in (False, True):
            yield _layer(model, settings.sizes(8192)[0], train)
        for tokens in settings.sizes(1, 16):
            yield _routed_layer(model, tokens)
    for model in models:
        for tokens in () if settings.smoke else (1, 16, 64, 128, 1024):
            yield _layer(model, tokens, train=False)
        for tokens in settings.sizes(16, 8192):
            yield _quantized_layer(model, tokens)
    (model,) = settings.models(QWEN3_30B_A3B)
    for tokens in settings.sizes(8192, 16):
        yield Case(
            f"route/{model.name}",
            tokens,
            partial(_logits, model, tokens),
            on_tensors(partial(fusedops.route, top_k=model.top_k)),
            {"torch.compile": on_tensors(partial(compiled(_route), top_k=model.top_k))},
            nbytes=tokens * (4 * model.num_experts + 8 * model.top_k),
        )


def _layer(model: ModelShape, tokens: int, train: bool) -> Case:
    expert_values = 3 * model.hidden * model.intermediate
    # The same seed gives the same routing on every device.
    active = len(Inputs("cpu").routing(tokens, model)[1].unique())
    passes = 3 if train else 1
    return Case(
        f"fused_moe/{model.name}/{'train' if train else 'forward'}",
        tokens,
        partial(_inputs, model, tokens),
        on_tensors(fusedops.fused_moe, train),
        {
            "torch._grouped_mm": on_tensors(compiled(_grouped_mm_layer), train),
            "transformers-grouped_mm": partial(_transformers, "grouped_mm", train),
            "transformers-batched_mm": partial(_transformers, "batched_mm", train),
            "liger": on_tensors(_liger, train),
            f"{OURS}, portable kernels": partial(_portable, train),
        },
        flops=passes * 2 * tokens * model.top_k * expert_values,
        nbytes=passes * 2 * (active * expert_values + 2 * tokens * model.hidden),
    )


def _portable(train: bool, inputs: Sequence[Tensor]) -> Call:
    """What runs where every trial is lost."""
    return forced_verdict(False)(on_tensors(fusedops.fused_moe, train)(inputs))


def _routed_layer(model: ModelShape, tokens: int) -> Case:
    def make_inputs(make: Inputs) -> list[Tensor]:
        # Logits that choose `_layer`'s experts, so that its count of bytes holds.
        *floats, weights, ids = _inputs(model, tokens, make)
        logits = weights.new_full((tokens, model.num_experts), -30.0)
        return [*floats, logits.scatter(1, ids.long(), weights.log())]

    def ours(x: Tensor, w_gate_up: Tensor, w_down: Tensor, logits: Tensor) -> Tensor:
        return fusedops.fused_moe(x, w_gate_up, w_down, *fusedops.route(logits, model.top_k))

    peer = partial(compiled(_routed_grouped_mm_layer), top_k=model.top_k)
    return dataclasses.replace(
        _layer(model, tokens, train=False),
        series=f"route_and_fused_moe/{model.name}",
        make=make_inputs,
        ours=on_tensors(ours),
        peers={"torch._grouped_mm": on_tensors(peer)},
    )


def _quantized_layer(model: ModelShape, tokens: int) -> Case:
    def w4a8(inputs: Sequence[Tensor]) -> Call:
        x, w_gate_up, w_down, weights, ids = inputs
        experts = fusedops.quantize_weight(w_gate_up), fusedops.quantize_weight(w_down)
        return partial(fusedops.fused_moe, x, *experts, weights, ids, act_bits=8)

    def mxfp4(inputs: Sequence[Tensor]) -> Call:
        x, *matrices, weights, ids = inputs
        gate_up, down = (fusedops.quantize_weight(w, format="mxfp4") for w in matrices)
        return partial(fusedops.fused_moe, x, gate_up, down, weights, ids, act_bits=16)

    floats = _layer(model, tokens, train=False)
    return dataclasses.replace(
        floats,
        series=f"w4a8_fused_moe/{model.name}",
        ours=w4a8,
        peers={
            f"{OURS}, bf16": floats.ours,
            f"{OURS}, mxfp4 weight-only": mxfp4,
            "torch._grouped_mm": floats.peers["torch._grouped_mm"],
        },
        nbytes=floats.nbytes * 33 // 128,
        peer_tolerance=QUANTIZATION_NOISE,
    )


def _inputs(model: ModelShape, tokens: int, make: Inputs) -> list[Tensor]:
    routing = make.routing(tokens, model)
    w_gate_up = make.weight(model.num_experts, 2 * model.intermediate, model.hidden)
    w_down = make.weight(model.num_experts, model.hidden, model.intermediate)
    return [make.normal(tokens, model.hidden), w_gate_up, w_down, *routing]


def _logits(model: ModelShape, tokens: int, make: Inputs) -> list[Tensor]:
    # In fp32, where ties are too rare for their order to matter.
    return [make.normal(tokens, model.num_experts, dtype=torch.float32)]


def _route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    best, ids = logits.topk(top_k)
    return best.softmax(-1), ids.int()


def _grouped_mm_layer(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    experts, order = ids.flatten().sort()
    every_expert = torch.arange(len(w_down), device=x.device, dtype=experts.dtype)
    offsets = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w_gate_up.mT, offsets).chunk(2, dim=-1)
    out = torch._grouped_mm(F.silu(gate) * up, w_down.mT, offsets)
    rows = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (out[rows].unflatten(0, ids.shape) * weights[..., None]).sum(1).to(x.dtype)


def _routed_grouped_mm_layer(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, logits: Tensor, top_k: int
) -> Tensor:
    return _grouped_mm_layer(x, w_gate_up, w_down, *_route(logits, top_k))


def _transformers(implementation: str, train: bool, inputs: Sequence[Tensor]) -> Call:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    *floats, ids = inputs
    count, hidden, width = floats[2].shape
    if implementation == "batched_mm" and ids.numel() * 6 * hidden * width > _MOST_GATHERED_BYTES:
        raise Unavailable("it copies an expert's weights for each token: over 16 GiB here")
    config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=width, num_experts=count)
    config._experts_implementation = implementation
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)

    def layer(x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        parameters = {"gate_up_proj": w_gate_up, "down_proj": w_down}
        return torch.func.functional_call(experts, parameters, (x, ids, weights))

    return on_tensors(layer, train)([*floats, ids.long()])


def _liger(x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, w_gate_up, w_down, ids, weights)
