"""A small call of every op, for the tests that walk them all."""

import functools
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

import fusedops as fo
from fusedops.attention.ops import norm_rope_append
from fusedops.devtools.inputs import Inputs
from fusedops.gemm.ops import gated_linear, norm_quantize, swiglu_quantize
from fusedops.loss.ops import linear_logits
from fusedops.sampling.ops import sample
from tests.support import DEVICE, ints, randn


@dataclass
class Example:
    function: object
    make_args: object  # from a number of tokens
    differentiable: tuple = ()  # the arguments that take gradients
    is_gemm: bool = False
    gives_fp32: bool = False  # also under autocast
    is_exportable: bool = True
    smooth_twin: object = None  # what a straight-through gradient is the gradient of

    def args(self, tokens=5, grad=False):
        args = self.make_args(tokens)
        for index in self.differentiable if grad else ():
            args[index].requires_grad_()
        return args


def caches():
    return randn(9, 4, 2, 16), randn(9, 4, 2, 16)


def tokens_of(count):
    return ints(range(count))


def append(k, v, k_cache, v_cache, slots):
    fo.append_kv(k, v, k_cache, v_cache, slots)
    return k_cache + 0, v_cache + 0


def paged_args(t):
    table = ints([[0, 1, 2, 3], [7, 6, 5, 4]])
    return randn(t, 4, 16), *caches(), table, ints([0, 1, t]), ints([3, t + 2])


def planned(*args):
    return fo.paged_attention(*args[:-1], causal=True, plan=args[-1])


def planned_args(t, kv_heads=2):
    args = paged_args(t)
    sizes = {"num_q_heads": 4, "num_kv_heads": kv_heads, "head_dim": 16, "page_size": 4}
    # Updated, as a compiled model's is: a new plan may pick another of the three tile heights.
    plan = fo.plan_attention(*paged_args(5)[3:], **sizes, causal=True, max_tokens=40, num_workers=3)
    plan.update(*args[3:])
    return *args, plan


def mla(q, cache, page_table, cu_seqlens_q, seqlens_k, plan=None):
    parts = *q.split([12, 4], 2), *cache.split([12, 4], 2)
    indices = page_table, cu_seqlens_q, seqlens_k
    return fo.mla_attention(*parts, *indices, scale=0.3, causal=True, plan=plan)


def mla_args(args):
    q, k_cache, _, *rest = args
    return q, k_cache[:, :, 0], *rest


def moe_args(t):
    ids = ints([[i % 3, (i + 1) % 3] for i in range(t)]).view(t, 2)
    return randn(t, 32), randn(3, 32, 32, std=0.2), randn(3, 32, 16, std=0.2), randn(t, 2), ids


def int4_moe_args(t):
    x, w_gate_up, w_down, *routing = moe_args(t)
    w_gate_up, w_down = fo.quantize_weight(w_gate_up), fo.quantize_weight(w_down)
    # Already on the grid, so that the straight-through gradient is taken at the same point.
    x = fo.quantize_activation(x, w_gate_up, bits=8).dequantize()
    return x, w_gate_up, w_down, *routing


def lora_moe(x, w_gate_up, w_down, weights, ids, *factors):
    lora = {"gate_up_lora": factors[:2], "down_lora": factors[2:]}
    return fo.fused_moe(x, w_gate_up, w_down, weights, ids, **lora)


def lora_factors():
    shapes = (4, 32), (32, 4), (2, 16), (32, 2)
    return [randn(3, *shape, std=0.2) for shape in shapes]


def head_args(t):
    return randn(t, 32), randn(40, 32, std=0.2), randn(40), ints([-100, *range(1, t)])


def logprobs_and_entropy(x, weight, bias, targets):
    return fo.linear_logprobs(x, weight, targets, bias=bias, temperature=0.7, return_entropy=True)


def smoothed_loss(x, weight, bias, targets):
    options = {"softcap": 3.0, "label_smoothing": 0.1, "z_loss": 0.01}
    return fo.linear_cross_entropy(x, weight, targets, bias=bias, **options)


def fp8_both_ways(x, weight, bias):
    return fo.quantized_linear(x, weight, bias) + fo.quantized_linear(x, weight, bias, act_bits=16)


def fused_quantizers(x, norm_weight, weight):
    both = fo.w4a4_linear(norm_quantize(x, x, norm_weight, 1e-6, weight, 4)[0], weight)
    return fo.w4a4_linear(swiglu_quantize(both, weight, 4), weight)


COMMUNICATORS = {
    device: fo.Communicator(max_tokens=16, hidden=32, dtype=torch.float32, device=device)
    for device in (DEVICE, "meta")
}


def reduce_and_fork(x, residual, weight):
    comm = COMMUNICATORS[x.device.type]
    y, total = fo.all_reduce_rms_norm(x, residual, weight, comm, algorithm="two_shot")
    return fo.copy_to_ranks(y, comm) * 2, total


EXPERT_COMMUNICATORS = {
    (device, dtype): fo.ExpertCommunicator(
        max_tokens=16, hidden=32, top_k=2, dtype=dtype, device=device
    )
    for device in (DEVICE, "meta")
    for dtype in (torch.float32, torch.bfloat16)
}


def mxfp4_moe_args(t):
    x, *experts, weights, ids = moe_args(t)
    return x, *(fo.quantize_weight(w, format="mxfp4") for w in experts), weights, ids


def fused_expert_parallel(x, *tensors):
    dtype = torch.bfloat16 if torch.is_autocast_enabled(DEVICE) else x.dtype
    comm = EXPERT_COMMUNICATORS[x.device.type, dtype]
    return fo.expert_parallel_moe(x, *tensors, comm, algorithm="fused", act_bits=16)


def delta_args(t, *channels):
    q, k, v = randn(t, 1, 16), randn(t, 1, 16), randn(t, 1, 16)
    return q, k, v, -randn(t, 1, *channels).abs(), randn(t, 1).sigmoid(), randn(2, 1, 16, 16)


def delta_rule(q, k, v, g, beta, state, cu_seqlens):
    options = {"normalize_qk": True, "initial_state": state, "return_state": True}
    return fo.gated_delta_rule(q, k, v, g, beta, cu_seqlens, **options)


def delta_decode(q, k, v, g, beta, states, indices):
    return fo.gated_delta_rule_decode(q, k, v, g, beta, states, indices), states + 0


def conv_args(t):
    return randn(t, 16), randn(16, 4), randn(16), randn(2, 16, 3)


def conv(x, weight, bias, state, cu_seqlens):
    options = {"activation": "silu", "initial_state": state, "return_state": True}
    return fo.causal_conv1d(x, weight, cu_seqlens, bias=bias, **options)


def conv_decode(x, weight, bias, states, indices):
    return fo.causal_conv1d_decode(x, weight, states, indices, bias=bias), states + 0


def two_live_tokens(t):
    return ints([1, 0] + [-1] * (t - 2))


def dora_with_dropout(base, lora, magnitude, norm, bias, dropped_base):
    return fo.dora_compose(base, lora, magnitude, norm, bias=bias, dropped_base=dropped_base)


def dora_args(t):
    return randn(t, 32), randn(t, 32), randn(32), randn(32).abs() + 1


EXAMPLES = {
    "rms_norm": Example(fo.rms_norm, lambda t: (randn(t, 32), randn(32)), (0, 1)),
    "add_rms_norm": Example(
        fo.add_rms_norm, lambda t: (randn(t, 32), randn(t, 32), randn(32)), (0, 1, 2)
    ),
    # A communicator lives in one process, so no exported program can hold one.
    "all_reduce_rms_norm": Example(
        reduce_and_fork,
        lambda t: (randn(t, 32), randn(t, 32), randn(32)),
        (0, 1, 2),
        is_exportable=False,
    ),
    "swiglu": Example(fo.swiglu, lambda t: (randn(t, 32), randn(t, 32)), (0, 1)),
    "geglu": Example(
        functools.partial(fo.swiglu, activation="gelu"), lambda t: (randn(t, 32),), (0,)
    ),
    "rope": Example(
        fo.rope,
        lambda t: (randn(t, 4, 16), randn(t, 2, 16), tokens_of(t), randn(20, 8), randn(20, 8)),
        (0, 1),
    ),
    "append_kv": Example(
        append, lambda t: (randn(t, 2, 16), randn(t, 2, 16), *caches(), tokens_of(t))
    ),
    "norm_rope_append": Example(
        norm_rope_append,
        lambda t: (
            *(randn(t, heads, 16) for heads in (4, 2, 2)),
            *caches(),
            *(tokens_of(t), tokens_of(t), randn(20, 8), randn(20, 8)),
        ),
    ),
    "paged_attention": Example(
        functools.partial(fo.paged_attention, causal=True), paged_args, (0, 1, 2), is_gemm=True
    ),
    "planned_attention": Example(planned, planned_args, (0, 1, 2), is_gemm=True),
    "mla_attention": Example(mla, lambda t: mla_args(paged_args(t)), is_gemm=True),
    "planned_mla_attention": Example(mla, lambda t: mla_args(planned_args(t, 1)), is_gemm=True),
    "packed_attention": Example(
        functools.partial(fo.packed_attention, causal=True),
        lambda t: (randn(t, 4, 16), randn(t, 2, 16), randn(t, 2, 16), ints([0, 2, t])),
        (0, 1, 2),
        is_gemm=True,
    ),
    "merge_attention": Example(
        fo.merge_attention,
        lambda t: (randn(t, 2, 16), randn(t, 2), randn(t, 2, 16), randn(t, 2)),
        (0, 1, 2, 3),
    ),
    "gated_delta_rule": Example(
        delta_rule, lambda t: (*delta_args(t), ints([0, 2, t])), tuple(range(6)), is_gemm=True
    ),
    "gated_delta_rule_decode": Example(
        delta_decode, lambda t: (*delta_args(t, 16), two_live_tokens(t))
    ),
    "causal_conv1d": Example(conv, lambda t: (*conv_args(t), ints([0, 2, t])), (0, 1, 2, 3)),
    "causal_conv1d_decode": Example(conv_decode, lambda t: (*conv_args(t), two_live_tokens(t))),
    "gated_rms_norm": Example(
        fo.gated_rms_norm, lambda t: (randn(t, 2, 16), randn(t, 2, 16), randn(16)), (0, 1, 2)
    ),
    "sample": Example(sample, lambda t: Inputs(DEVICE, torch.float32).sampling(t, 40, 9, 0.9)),
    "route": Example(functools.partial(fo.route, top_k=2), lambda t: (randn(t, 8),), (0,)),
    "grouped_gemm": Example(
        fo.grouped_gemm,
        lambda t: (randn(t, 32), randn(2, 16, 32), ints([2, t])),
        (0, 1),
        is_gemm=True,
    ),
    "expert_parallel_moe": Example(
        fused_expert_parallel, moe_args, is_gemm=True, is_exportable=False
    ),
    "expert_parallel_weight_only": Example(
        fused_expert_parallel, mxfp4_moe_args, is_gemm=True, is_exportable=False
    ),
    "fused_moe": Example(fo.fused_moe, moe_args, (0, 1, 2, 3), is_gemm=True),
    "lora_moe": Example(
        lora_moe, lambda t: (*moe_args(t), *lora_factors()), (0, 1, 2, 3, 5, 6, 7, 8), is_gemm=True
    ),
    "packed_lora_moe": Example(
        lora_moe, lambda t: (*mxfp4_moe_args(t), *lora_factors()), (0, 3, 5, 6, 7, 8), is_gemm=True
    ),
    "int4_moe": Example(
        functools.partial(fo.fused_moe, act_bits=8),
        int4_moe_args,
        (0, 3),
        is_gemm=True,
        smooth_twin=lambda x, up, down, *rest: fo.fused_moe(x, up, down, *rest, act_bits=16),
    ),
    "w4a4_linear": Example(
        fo.w4a4_linear,
        lambda t: (randn(t, 64), fo.quantize_weight(randn(16, 64)), randn(16)),
        (0, 2),
        smooth_twin=lambda x, weight, bias: x @ weight.dequantize().T + bias,
        is_gemm=True,
    ),
    "linear_logprobs": Example(
        logprobs_and_entropy, head_args, (0, 1, 2), is_gemm=True, gives_fp32=True
    ),
    "linear_cross_entropy": Example(
        smoothed_loss, head_args, (0, 1, 2), is_gemm=True, gives_fp32=True
    ),
    "linear_logits": Example(linear_logits, lambda t: (randn(t, 32), randn(40, 32))),
    "quantized_linear": Example(
        fp8_both_ways,
        lambda t: (randn(t, 64), fo.quantize_weight(randn(16, 64), format="fp8"), randn(16)),
        (0, 2),
        smooth_twin=lambda x, weight, bias: 2 * (x @ weight.dequantize().T + bias),
        is_gemm=True,
    ),
    "dora_norm": Example(
        fo.dora_norm,
        lambda t: (randn(t, 32), randn(4, 32), randn(t, 4)),
        is_gemm=True,
        gives_fp32=True,
    ),
    "packed_dora_norm": Example(
        fo.dora_norm,
        lambda t: (fo.quantize_weight(randn(16, 64)), randn(t, 64), randn(16, t)),
        is_gemm=True,
        gives_fp32=True,
    ),
    "dora_compose": Example(fo.dora_compose, dora_args, (0, 1, 2, 3)),
    "dora_with_dropout": Example(
        dora_with_dropout, lambda t: (*dora_args(t), randn(32), randn(t, 32)), (0, 1, 2, 3, 4, 5)
    ),
    "gated_linear": Example(gated_linear, lambda t: (randn(t, 32), randn(48, 32), randn(48))),
    "quantize_activation": Example(
        lambda x, weight: fo.w4a4_linear(fo.quantize_activation(x, weight), weight),
        lambda t: (randn(t, 64), fo.quantize_weight(randn(16, 64))),
        (0,),
        smooth_twin=lambda x, weight: x @ weight.dequantize().T,
        is_gemm=True,
    ),
    "fused_quantizers": Example(
        fused_quantizers, lambda t: (randn(t, 64), randn(64), fo.quantize_weight(randn(128, 64)))
    ),
}


def clone(args):
    return pytree.tree_map(lambda x: x.detach().clone().requires_grad_(x.requires_grad), args)
