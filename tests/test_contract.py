"""What every op promises, checked for each one that is registered."""

import functools
from dataclasses import dataclass

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedops as fo
from fusedops.attention.ops import norm_rope_append
from fusedops.devtools.inputs import Inputs
from fusedops.gemm.ops import norm_quantize, swiglu_quantize
from fusedops.runtime.registry import OPS
from fusedops.sampling.ops import sample
from tests.support import DEVICE, as_tuple, ints, randn


@dataclass
class Example:
    function: object
    make_args: object  # from a number of tokens
    differentiable: tuple = ()  # the arguments that take gradients
    is_product: bool = False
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


def planned_args(t):
    args = paged_args(t)
    sizes = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 16, "page_size": 4}
    # Updated, as a compiled model's is: a new plan may pick another of the three tile heights.
    plan = fo.plan_attention(*paged_args(5)[3:], **sizes, causal=True, max_tokens=40, num_workers=3)
    plan.update(*args[3:])
    return *args, plan


def moe_args(t):
    ids = ints([[i % 3, (i + 1) % 3] for i in range(t)]).view(t, 2)
    return randn(t, 32), randn(3, 32, 32, std=0.2), randn(3, 32, 16, std=0.2), randn(t, 2), ids


def int4_moe_args(t):
    x, w_gate_up, w_down, *routing = moe_args(t)
    return x, fo.quantize_weight(w_gate_up), fo.quantize_weight(w_down), *routing


def fused_quantizers(x, gain, weight):
    both = fo.w4a4_linear(norm_quantize(x, x, gain, 1e-6, weight, 4)[0], weight)
    return fo.w4a4_linear(swiglu_quantize(both, weight, 4), weight)


COMMUNICATORS = {
    device: fo.Communicator(max_tokens=16, hidden=32, dtype=torch.float32, device=device)
    for device in (DEVICE, "meta")
}


def reduce_and_fork(x, residual, weight):
    comm = COMMUNICATORS[x.device.type]
    y, total = fo.all_reduce_rms_norm(x, residual, weight, comm, algorithm="two_shot")
    return fo.copy_to_ranks(y, comm) * 2, total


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
        functools.partial(fo.paged_attention, causal=True), paged_args, (0, 1, 2), is_product=True
    ),
    "planned_attention": Example(planned, planned_args, (0, 1, 2), is_product=True),
    "packed_attention": Example(
        functools.partial(fo.packed_attention, causal=True),
        lambda t: (randn(t, 4, 16), randn(t, 2, 16), randn(t, 2, 16), ints([0, 2, t])),
        (0, 1, 2),
        is_product=True,
    ),
    "merge_attention": Example(
        fo.merge_attention,
        lambda t: (randn(t, 2, 16), randn(t, 2), randn(t, 2, 16), randn(t, 2)),
        (0, 1, 2, 3),
    ),
    "sample": Example(sample, lambda t: Inputs(DEVICE, torch.float32).sampling(t, 40, 9, 0.9)),
    "route": Example(functools.partial(fo.route, top_k=2), lambda t: (randn(t, 8),), (0,)),
    "grouped_gemm": Example(
        fo.grouped_gemm,
        lambda t: (randn(t, 32), randn(2, 16, 32), ints([2, t])),
        (0, 1),
        is_product=True,
    ),
    "fused_moe": Example(fo.fused_moe, moe_args, (0, 1, 2, 3), is_product=True),
    "int4_moe": Example(
        functools.partial(fo.fused_moe, act_bits=8), int4_moe_args, is_product=True
    ),
    "w4a4_linear": Example(
        fo.w4a4_linear,
        lambda t: (randn(t, 64), fo.quantize_weight(randn(16, 64)), randn(16)),
        (0, 2),
        smooth_twin=lambda x, weight, bias: x @ weight.dequantize().T + bias,
        is_product=True,
    ),
    "fused_quantizers": Example(
        fused_quantizers, lambda t: (randn(t, 64), randn(64), fo.quantize_weight(randn(128, 64)))
    ),
}
every_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)


def clone(args):
    return pytree.tree_map(lambda x: x.detach().clone().requires_grad_(x.requires_grad), args)


def outputs_and_gradients(function, args):
    args = clone(args)
    outputs = as_tuple(function(*args))
    leaves = [arg for arg in pytree.tree_leaves(args) if arg.requires_grad]
    if not leaves:
        return outputs
    ends = [out for out in outputs if out.requires_grad]
    return *outputs, *torch.autograd.grad(ends, leaves, [out.detach() for out in ends])


class RecordedCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusedops":
            self.calls.append((op, pytree.tree_map_only(torch.Tensor, torch.clone, args)))
        return op(*args, **(kwargs or {}))


def recorded_calls(example):
    args = example.args(grad=True)
    with RecordedCalls() as mode:
        outputs_and_gradients(example.function, args)
    return mode.calls


def test_every_registered_op_has_an_example():
    called = {op._opname for example in EXAMPLES.values() for op, _ in recorded_calls(example)}
    assert called == set(OPS)


@every_example
def test_schemas_and_fakes_tell_the_truth(example, backend):
    for op, args in recorded_calls(example):
        args = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@every_example
def test_all_of_opcheck(example):
    for op, args in recorded_calls(example):
        args = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        if OPS[op._opname].gradient is not None and args[0].is_floating_point():
            args[0].requires_grad_()
        torch.library.opcheck(op, args)


@pytest.mark.parametrize("name", [name for name, each in EXAMPLES.items() if each.differentiable])
def test_each_gradient_is_the_slope_along_a_random_line(name, backend):
    example, step = EXAMPLES[name], 2e-3
    args = example.args(grad=True)
    outputs = [out for out in as_tuple(example.function(*args)) if out.requires_grad]
    seeds = [torch.randn_like(out) for out in outputs]
    grads = torch.autograd.grad(outputs, [args[i] for i in example.differentiable], seeds)
    for index, grad in zip(example.differentiable, grads, strict=True):
        line, ends = torch.randn_like(grad), []
        for moved in (args[index] + step * line, args[index] - step * line):
            with torch.no_grad(), fo.backend("reference"):
                function = example.smooth_twin or example.function
                results = as_tuple(function(*args[:index], moved, *args[index + 1 :]))
            ends.append(sum((r.double() * s).sum() for r, s in zip(results, seeds, strict=False)))
        slope = (ends[0] - ends[1]) / (2 * step)
        assert abs((grad * line).sum() - slope) <= 2e-3 * grad.norm(), index


def flops_of(function, args):
    with FlopCounterMode(display=False) as counter:
        outputs_and_gradients(function, args)
    return counter.get_total_flops()


@every_example
def test_products_alone_have_flops(example):
    has_products = example.is_product or example.function is fused_quantizers
    assert (flops_of(example.function, example.args(grad=True)) > 0) == has_products


@pytest.mark.parametrize(
    ("name", "forward", "factor"),
    [
        ("packed_attention", 4 * (2 * 2 + 3 * 3) * 4 * 16, 3.5),
        ("planned_attention", 4 * (1 * 3 + 4 * 7) * 4 * 16, 3.5),
        ("grouped_gemm", 2 * 5 * 32 * 16, 3),
        ("fused_moe", 6 * 10 * 32 * 16, 3),
    ],
)
def test_flops_are_those_of_the_plain_products(name, forward, factor):
    example = EXAMPLES[name]
    assert flops_of(example.function, example.args()) == forward
    assert flops_of(example.function, example.args(grad=True)) == factor * forward


@every_example
def test_compiles_whole_and_once_for_every_length(example):
    torch.compiler.reset()
    compiled = torch.compile(example.function, fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (11, "fail_on_recompile")):
        args = example.args(tokens, grad=True)
        with torch.compiler.set_stance(stance):
            result = outputs_and_gradients(compiled, args)
        torch.testing.assert_close(result, outputs_and_gradients(example.function, args))


@pytest.mark.parametrize("name", [name for name, each in EXAMPLES.items() if each.is_exportable])
def test_exports(name):
    example = EXAMPLES[name]

    class Module(torch.nn.Module):
        def forward(self, args):
            return example.function(*args)

    args = example.args()
    program = torch.export.export(Module(), (clone(args),))
    assert "torch.ops.fusedops." in program.graph_module.code
    torch.testing.assert_close(program.module()(clone(args)), example.function(*clone(args)))


@every_example
def test_meta_tensors_give_shapes(example):
    args = example.args()
    on_meta = example.function(*pytree.tree_map(lambda x: x.to("meta"), args))
    for fake, real in zip(as_tuple(on_meta), as_tuple(example.function(*args)), strict=True):
        assert (fake.shape, fake.dtype, fake.is_meta) == (real.shape, real.dtype, True)


@every_example
def test_autocast_narrows_products_alone(example, backend):
    args = example.args()
    expected = as_tuple(example.function(*clone(args)))[0]
    with torch.autocast(DEVICE, torch.bfloat16):
        result = as_tuple(example.function(*args))[0]
    if example.is_product:
        assert result.dtype == torch.bfloat16
        assert torch.cosine_similarity(result.flatten().float(), expected.flatten(), dim=0) > 0.99
    else:
        assert torch.equal(result, expected)


@every_example
def test_repeats_to_the_bit_and_under_checkpointing(example, backend, deterministic):
    args = example.args(grad=True)
    recomputing = functools.partial(checkpoint, example.function, use_reentrant=False)
    first, second = (outputs_and_gradients(f, args) for f in (example.function, recomputing))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@every_example
def test_no_gradient_is_lost_silently(example):
    for index, arg in enumerate(example.args()):
        is_float = isinstance(arg, torch.Tensor) and arg.is_floating_point()
        if is_float and index not in example.differentiable:
            args = example.args()
            args[index].requires_grad_()
            with pytest.raises(NotImplementedError, match="has no gradient for"):
                example.function(*args)
            with torch.no_grad():
                example.function(*args)


def test_forward_mode_is_refused():
    x, weight = EXAMPLES["rms_norm"].args()
    with pytest.raises(NotImplementedError, match="rms_norm has no forward-mode derivative"):
        torch.func.jvp(lambda x: fo.rms_norm(x, weight), (x,), (x,))


@pytest.mark.parametrize(
    ("weight", "eps", "message"),
    [
        (None, 0.1, "weight is None, expected a tensor"),
        ([1.0], 0.1, "weight is of type list, expected a tensor"),
        (torch.ones(1), None, "eps is of type NoneType, expected a number"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(weight, eps, message):
    with pytest.raises(TypeError, match=message):
        fo.rms_norm(torch.ones(1), weight, eps)


def test_a_second_derivative_is_refused():
    x, weight = EXAMPLES["rms_norm"].args(grad=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(fo.rms_norm(x, weight).sum(), x, create_graph=True)


@every_example
def test_a_tensor_on_another_device_is_named(example):
    *others, last = example.args()
    if others:
        with pytest.raises(ValueError, match="is on meta, expected"):
            example.function(*others, pytree.tree_map(lambda x: x.to("meta"), last))


@pytest.mark.gpu
@every_example
def test_graph_replay_sees_new_inputs(example):
    args = example.args()
    example.function(*args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = example.function(*args)
    fresh = example.args()
    pytree.tree_map(torch.Tensor.copy_, args, fresh)
    graph.replay()
    torch.testing.assert_close(result, example.function(*fresh), rtol=0, atol=0)
