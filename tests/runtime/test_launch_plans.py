"""A launch plan saves a call its checks and lookups, and changes nothing else."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import fusedops
from fusedops.norm.configs import NormConfig
from fusedops.runtime import launch_plans
from fusedops.runtime.launch import launch
from fusedops.runtime.launch_plans import LaunchPlan, PlanCache
from fusedops.runtime.registry import trusted_arguments
from fusedops.runtime.tuning import forced, lookups_of
from tests.op_calls import EXAMPLES, clone
from tests.support import counted, ints, randn

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

pytestmark = pytest.mark.usefixtures("kernels")


def is_plan(function):
    return isinstance(getattr(function, "__self__", None), LaunchPlan)


def cached_functions():
    return [function for cache in launch_plans._CACHES for function in cache.functions.values()]


# An op that takes a communicator keeps state between calls, and is never planned.
@pytest.mark.parametrize("name", [name for name in EXAMPLES if EXAMPLES[name].is_exportable])
@torch.no_grad()
def test_every_op_is_planned_at_once_and_its_plan_serves_new_tensors(name):
    example = EXAMPLES[name]
    first, second = example.args(), example.args()
    expected = example.function(*clone(second))
    launch_plans.forget_launch_plans()
    example.function(*first)
    plans = cached_functions()
    assert plans
    assert all(map(is_plan, plans))
    result = example.function(*second)
    assert cached_functions() == plans
    torch.testing.assert_close(
        pytree.tree_leaves(result), pytree.tree_leaves(expected), rtol=0, atol=0
    )


def test_copies_views_and_repeated_arguments_are_planned_as_such():
    weight = randn(8)
    for make in (lambda: randn(8, 3).T, lambda: randn(2, 3, 20)[..., 5:13]):
        x = make()
        fusedops.add_rms_norm(x, x, weight)
        x, residual = make(), make()
        torch.testing.assert_close(fusedops.add_rms_norm(x, residual, weight)[1], x + residual)
    assert len(cached_functions()) == 2


def test_a_misaligned_tensor_does_not_get_the_aligned_kernel():
    values, weight = randn(4 * 64 + 1), torch.ones_like(randn(64))
    for x in (values[:-1].view(4, 64), values[1:].view(4, 64)):
        torch.testing.assert_close(fusedops.rms_norm(x, weight, 0), torch.rms_norm(x, [64], eps=0))
    assert len(cached_functions()) == 2


def test_a_plan_keeps_no_tensor_alive():
    x = randn(4, 64)
    references = weakref.ref(x), weakref.ref(fusedops.swiglu(x))
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@triton.jit
def copy_tile(y, source):
    rows = tl.arange(0, 16)
    tl.store(y + rows[:, None] * 16 + rows[None, :], source.load([0, 0]))


def copy_through_a_descriptor(x: Tensor) -> Tensor:
    y = x.new_empty(16, 16)
    launch(copy_tile, (1,), y, TensorDescriptor.from_tensor(x, [16, 16]))
    return y


def test_a_host_descriptor_is_rebuilt_for_each_call():
    cache = PlanCache(copy_through_a_descriptor, ["Tensor"])
    run = cache.add("key", [randn(16, 16)])
    assert is_plan(run)
    for _ in range(6):
        x = randn(16, 16)
        assert torch.equal(run(x), x)


OUTSIDER = torch.ones(1, device="meta")


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


@pytest.mark.parametrize(
    "launcher",
    [
        lambda x: x + OUTSIDER,
        lambda x: Box(x + 1),
        lambda x: torch.add(x, other=x),
        lambda x: x.split(2)[0] + 1,
        lambda x: torch.zeros(4, device=x.device),
    ],
    ids=["outside-tensor", "opaque-object", "keyword-tensor", "unseen-view", "device"],
)
def test_what_the_recorder_cannot_rebuild_gets_no_plan(launcher):
    assert PlanCache(launcher, ["Tensor"]).add("key", [randn(4)]) is launcher


def test_nothing_is_planned_while_torch_functions_are_off():
    def launcher(x):
        x.zero_()

    with torch._C.DisableTorchFunction():
        assert PlanCache(launcher, ["Tensor"]).add("key", [randn(4)]) is launcher


def test_whatever_differs_is_checked_again(checked):
    x, cache = randn(2, 1, 16), randn(1, 4, 1, 16)
    with torch.no_grad():
        fusedops.append_kv(x, x, cache, cache, ints([0, 1]))
        with pytest.raises(ValueError, match="slots holds 9"):
            fusedops.append_kv(x, x, cache, cache, ints([0, 9]))
        with pytest.raises(TypeError, match="slots has dtype"):
            fusedops.append_kv(x, x, cache, cache, ints([0, 1]).float())
    with pytest.raises(NotImplementedError, match="has no gradient"):
        fusedops.append_kv(x.requires_grad_(), x, cache, cache, ints([0, 1]))


def test_a_trusted_call_leaves_no_plan_for_bad_arguments():
    x, weight = randn(2, 8), randn(8)
    for context in (trusted_arguments, contextlib.nullcontext):
        with context(), pytest.raises(ValueError, match="eps is -1"):
            fusedops.rms_norm(x, weight, -1.0)


def test_another_config_or_backend_takes_effect():
    x = randn(300, 64, device="cpu")
    (lookup,) = lookups_of(lambda: fusedops.rms_norm(x, x[0]))
    with counted() as launches:
        fusedops.rms_norm(x, x[0])
        with forced(lookup, NormConfig(128, 4)):
            fusedops.rms_norm(x, x[0])
        with fusedops.backend("reference"):
            fusedops.rms_norm(x, x[0])
    assert [len(launch.programs) for launch in launches] == [10, 3]


def test_allowing_tf32_takes_effect():
    x, w, offsets = randn(16, 64), randn(1, 16, 64), ints([16])
    exact = fusedops.grouped_gemm(x, w, offsets)
    torch.set_float32_matmul_precision("high")
    try:
        assert not torch.equal(fusedops.grouped_gemm(x, w, offsets), exact)
    finally:
        torch.set_float32_matmul_precision("highest")
