"""The launch cache saves a launch Triton's own dispatch, and changes nothing else."""

import gc
import weakref

import pytest
import torch

import fusedops
from fusedops.norm.configs import NormConfig
from fusedops.runtime import launch_cache
from fusedops.runtime.launch import launch
from fusedops.runtime.tuning import forced, lookups_of
from tests.support import counted, ints, randn

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def misses(monkeypatch):
    """The kernels that the cache, which starts empty, had to ask Triton for."""
    asked, compile_kernel = [], launch_cache.compile_kernel
    monkeypatch.setattr(launch_cache, "_CACHES", {})
    monkeypatch.setattr(
        launch_cache,
        "compile_kernel",
        lambda kernel, *args: asked.append(kernel) or compile_kernel(kernel, *args),
    )
    return asked


def check_rms_norm(x):
    result = fusedops.rms_norm(x, torch.ones_like(x[0]), 0)
    torch.testing.assert_close(result, torch.rms_norm(x, x.shape[1:], eps=0))


@pytest.mark.gpu
def test_new_token_counts_find_the_same_entry(misses):
    for tokens in (5, 1, 16, 37, 200):
        check_rms_norm(randn(tokens, 64))
    assert len(misses) == 1


@pytest.mark.gpu
def test_a_misaligned_tensor_does_not_get_the_aligned_kernel(misses):
    values = randn(4 * 64 + 1)
    for x in [values[:-1].view(4, 64), values[1:].view(4, 64)] * 2:
        check_rms_norm(x)
    assert len(misses) == 2


@triton.jit
def scaled_copy(y, x, stride, SCALE: tl.constexpr = 1):
    lanes = tl.arange(0, 32)
    tl.store(y + lanes, tl.load(x + lanes * stride) * SCALE)


@pytest.mark.gpu
def test_strides_dtypes_constants_and_options_each_choose_their_kernel(misses):
    calls = [(1, torch.float32, {}), (2, torch.float32, {}), (2, torch.float16, {})]
    calls += [(2, torch.float16, {"SCALE": 2}), (2, torch.float16, {"num_warps": 1})]
    for stride, dtype, options in calls * 2:
        x, y = randn(32 * stride, dtype=dtype), randn(32, dtype=dtype)
        launch(scaled_copy, (1,), y, x, stride, **options)
        assert torch.equal(y, x[::stride] * options.get("SCALE", 1))
    assert len(misses) == len(calls)


@pytest.mark.gpu
def test_it_keeps_no_tensor_alive(misses):
    x = randn(4, 64)
    references = weakref.ref(x), weakref.ref(fusedops.swiglu(x))
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.gpu
def test_a_profiler_that_comes_later_sees_the_launches():
    x, seen, hooks = randn(4, 64), [], triton.knobs.runtime.launch_enter_hook
    fusedops.swiglu(x)
    hooks.add(seen.append)
    try:
        fusedops.swiglu(x)
    finally:
        hooks.remove(seen.append)
    assert [metadata.get()["name"] for metadata in seen] == ["swiglu_kernel"]


@triton.jit
def copy_tile(y, source):
    rows = tl.arange(0, 16)
    tl.store(y + rows[:, None] * 16 + rows[None, :], source.load([0, 0]))


def test_a_host_descriptor_is_rebuilt_for_each_call():
    for _ in range(3):
        x, y = randn(16, 16), randn(16, 16)
        launch(copy_tile, (1,), y, TensorDescriptor.from_tensor(x, [16, 16]))
        assert torch.equal(y, x)


def test_every_call_is_checked(checked):
    x, cache = randn(2, 1, 16), randn(1, 4, 1, 16)
    with torch.no_grad():
        fusedops.append_kv(x, x, cache, cache, ints([0, 1]))
        with pytest.raises(ValueError, match="slots holds 9"):
            fusedops.append_kv(x, x, cache, cache, ints([0, 9]))
        with pytest.raises(TypeError, match="slots has dtype"):
            fusedops.append_kv(x, x, cache, cache, ints([0, 1]).float())
    with pytest.raises(NotImplementedError, match="has no gradient"):
        fusedops.append_kv(x.requires_grad_(), x, cache, cache, ints([0, 1]))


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
