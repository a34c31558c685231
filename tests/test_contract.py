"""What every op promises, checked for each one that is registered."""

import functools

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedops as fo
from fusedops.gemm.ops import gated_linear
from fusedops.loss.ops import linear_logits
from fusedops.runtime.registry import OPS
from tests.op_calls import EXAMPLES, clone, fused_quantizers
from tests.support import DEVICE, as_tuple

every_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)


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
def test_only_gemms_have_flops(example):
    has_gemms = example.is_gemm or example.function in (
        fused_quantizers,
        gated_linear,
        linear_logits,
    )
    assert (flops_of(example.function, example.args(grad=True)) > 0) == has_gemms


@pytest.mark.parametrize(
    ("name", "forward", "factor"),
    [
        ("packed_attention", 4 * (2 * 2 + 3 * 3) * 4 * 16, 3.5),
        ("planned_attention", 4 * (1 * 3 + 4 * 7) * 4 * 16, 3.5),
        ("grouped_gemm", 2 * 5 * 32 * 16, 3),
        ("linear_logprobs", 2 * 5 * 32 * 40, 4),
        ("fused_moe", 6 * 10 * 32 * 16, 3),
    ],
)
def test_flops_are_those_of_the_plain_gemms(name, forward, factor):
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
def test_autocast_narrows_only_gemms(example, backend):
    args = example.args()
    expected = as_tuple(example.function(*clone(args)))[0]
    with torch.autocast(DEVICE, torch.bfloat16):
        result = as_tuple(example.function(*args))[0]
    if example.is_gemm:
        assert result.dtype == (torch.float32 if example.gives_fp32 else torch.bfloat16)
        assert not torch.equal(result.float(), expected)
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


def test_a_first_argument_of_none_is_named():
    with pytest.raises(TypeError, match="x is None, expected a tensor"):
        fo.rms_norm(None, torch.ones(1))
