"""Each kind of fault that the simulator catches, planted in a kernel that is otherwise right."""

import pytest
import torch
import triton
import triton.language as tl

import gpusim
from fusedops.runtime.launch import launch
from tests.simulated.support import needs_hopper
from tests.support import randn

pytestmark = pytest.mark.simulator


@triton.jit
def shifted_copy(source, target, read_shift, write_shift):
    lanes = tl.arange(0, 128)
    tl.store(target + lanes + write_shift, tl.load(source + lanes + read_shift))


@pytest.mark.parametrize("shifts", [(3, 0), (0, 3), (-3, 0), (0, -3)])
def test_an_access_out_of_bounds_names_its_instruction(shifts):
    source, target = randn(128), randn(128)
    shifted_copy[(1,)](source, target, 0, 0)
    assert torch.equal(source, target)
    with pytest.raises(RuntimeError, match=r"(?s)out of bounds.*shifted_copy.*at `(ld|st).global"):
        shifted_copy[(1,)](source, target, *shifts)


def test_a_freed_tensor_is_out_of_bounds():
    @triton.jit
    def follow(addresses, target):
        tl.store(target, tl.load(tl.load(addresses).to(tl.pointer_type(tl.float32))))

    source, target = randn(2**20), randn(1)
    address = torch.tensor([source.data_ptr()], device="cuda")
    follow[(1,)](address, target)
    assert target == source[0]
    del source
    with pytest.raises(RuntimeError, match="no allocation holds"):
        follow[(1,)](address, target)


@triton.jit
def matmul(a, b, out, K, IS_B_NEGATED: tl.constexpr):
    rows, steps = tl.arange(0, 64), tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 64):
        left = tl.load(a + rows[:, None] * K + start + steps[None, :])
        right = tl.load(b + rows[None, :] * K + start + steps[:, None])
        if IS_B_NEGATED:
            right = -right  # which sends the tile through registers into shared memory
        acc = tl.dot(left, right, acc)
    tl.store(out + rows[:, None] * 64 + rows[None, :], acc)


@pytest.mark.parametrize(
    ("omitted", "is_negated", "message"),
    [
        ("bar.sync", False, "shared memory race"),
        ("cp.async.wait_group", False, "shared memory race.*cp.async"),
        pytest.param("wgmma.wait_group", False, "race.*which a wgmma", marks=needs_hopper),
        pytest.param("fence.proxy.async", True, "missing proxy fence", marks=needs_hopper),
        pytest.param("fence.proxy.async", False, "proxy fence.*cp.async", marks=needs_hopper),
    ],
)
def test_a_missing_barrier_wait_or_fence(omitted, is_negated, message):
    a, b = randn(2, 64, 512, dtype=torch.bfloat16)
    out, sign = randn(64, 64), -1 if is_negated else 1
    launch(matmul, (1,), a, b, out, 512, is_negated)
    torch.testing.assert_close(out, sign * a.float() @ b.float().T, rtol=0, atol=1e-3)
    with gpusim.omitting(omitted), pytest.raises(RuntimeError, match=message):
        launch(matmul, (1,), a, b, out, 512, is_negated)


@needs_hopper
def test_an_accumulator_read_before_its_wgmma_has_ended():
    a = randn(64, 64, dtype=torch.bfloat16)
    with gpusim.omitting("wgmma.wait_group"), pytest.raises(RuntimeError, match="accumulator"):
        matmul[(1,)](a, a, randn(64, 64), 64, False, num_stages=1)


@triton.jit
def histogram(values, out):
    tl.store(out + tl.arange(0, 128), tl.histogram(tl.load(values + tl.arange(0, 1024)), 128))


def test_shared_atomics_race_with_plain_accesses_but_not_with_each_other():
    values = torch.randint(0, 128, (1024,), dtype=torch.int32).cuda()
    out = torch.empty_like(values[:128])
    histogram[(1,)](values, out)
    assert out.tolist() == values.cpu().bincount(minlength=128).tolist()
    with gpusim.omitting("bar.sync"), pytest.raises(RuntimeError, match=r"race.*updates"):
        histogram[(1,)](values, out)


@triton.jit
def total(values, out):
    tl.store(out, tl.sum(tl.load(values + tl.arange(0, 1024))))


def test_a_race_between_warps_is_found_in_whatever_order_they_run():
    values, out = torch.ones(1024, device="cuda"), randn(1)
    total[(1,)](values, out)
    assert out.item() == 1024
    for seed in range(5):
        with (
            gpusim.interleaved(seed),
            gpusim.omitting("bar.sync"),
            pytest.raises(RuntimeError, match=r"shared memory race.*warp \d"),
        ):
            total[(1,)](values, out)


@triton.jit
def grid_barrier(arrivals):
    tl.atomic_add(arrivals, 1)
    while tl.atomic_add(arrivals, 0) < tl.num_programs(0):
        pass


def test_programs_that_wait_for_one_that_cannot_start_deadlock():
    arrivals = torch.zeros(1, dtype=torch.int32, device="cuda")
    grid_barrier[(8,)](arrivals)
    assert arrivals.item() == 8
    with (
        gpusim.interleaved(0, max_resident=7),
        pytest.raises(RuntimeError, match=r"deadlock.*7 resident programs spin, and 1 can't start"),
    ):
        grid_barrier[(8,)](arrivals.zero_())


@pytest.mark.parametrize(
    "sync",
    [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero, lambda _: torch.cuda.synchronize()],
    ids=["item", "cpu", "nonzero", "synchronize"],
)
def test_a_host_sync_in_a_capture(sync):
    x, graph = randn(1), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            sync(x)
        with pytest.raises(RuntimeError, match="previous error during capture"):
            graph.capture_end()


def test_a_launch_past_the_cards_limits():
    a, out = randn(64, 512, dtype=torch.bfloat16), randn(64, 64)
    with pytest.raises(RuntimeError, match="65536 programs along y, past the limit of 65535"):
        matmul[(1, 65536)](a, a, out, 512, False)
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        matmul[(1,)](a, a, out, 512, False, num_stages=16)
    with pytest.raises(RuntimeError, match="programs that must run together"):
        total[(10**5,)](out, out, launch_cooperative_grid=True)


def test_an_unknown_instruction():
    @triton.jit
    def read_clock(out):
        asm: tl.constexpr = "pmevent 1; mov.u32 $0, 0;"
        tl.store(out, tl.inline_asm_elementwise(asm, "=r", [], tl.int32, is_pure=False, pack=1))

    with pytest.raises(RuntimeError, match="unknown instruction `pmevent"):
        read_clock[(1,)](randn(1))
