"""The simulator's arithmetic, order of execution, counts and graphs."""

import pytest
import torch
import triton
import triton.language as tl

import gpusim
from tests.support import randn

pytestmark = pytest.mark.simulator


@triton.jit
def convert(source, target):
    lanes = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target + lanes, tl.load(source + lanes).to(target.dtype.element_ty))


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "target",
    [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2],
    ids=str,
)
def test_every_16_bit_value_converts_as_torch_converts_it(source, target):
    if target.itemsize == 1 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the card has no fp8 conversions")
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source)
    out = torch.empty(2**16, dtype=target, device="cuda")
    convert[(64,)](values.cuda(), out)
    expected = values.float()
    if target.itemsize == 1:  # a GPU saturates
        expected = expected.clamp(-torch.finfo(target).max, torch.finfo(target).max)
    torch.testing.assert_close(
        out.cpu().float(), expected.to(target).float(), rtol=0, atol=0, equal_nan=True
    )


@triton.jit
def take_tickets(counter, tickets):
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))


def order_of_programs(seed):
    counter, tickets = torch.zeros(17, dtype=torch.int32, device="cuda").split([1, 16])
    with gpusim.interleaved(seed):
        take_tickets[(16,)](counter, tickets)
    return tickets.tolist()


def test_a_seed_decides_the_order_of_programs():
    first, again, other = map(order_of_programs, (1, 1, 2))
    assert first == again != other
    assert sorted(first) == sorted(other) == list(range(16))


@triton.jit
def doubled(source, target, size):
    lanes = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(target + lanes, 2 * tl.load(source + lanes, lanes < size), lanes < size)


def test_launches_and_bytes_are_counted():
    source, target = randn(1000), randn(1000, dtype=torch.float16)
    with gpusim.count_launches() as launches:
        doubled[(4,)](source, target, 1000)
    (launch,) = launches
    assert (launch.kernel, launch.grid) == ("doubled", (4, 1, 1))
    assert (launch.loaded_from(source), launch.stored_to(source)) == (4000, 0)
    assert (launch.loaded_from(target), launch.stored_to(target)) == (0, 2000)


def test_a_graph_runs_at_each_replay_and_not_at_its_capture():
    x, out, graph = randn(300), torch.zeros(300, device="cuda"), torch.cuda.CUDAGraph()
    doubled[(2,)](x, torch.empty_like(x), 300)
    with torch.cuda.graph(graph):
        doubled[(2,)](x + 1, out, 300)
    assert not out.any()
    for _ in range(2):
        x.normal_()
        with gpusim.count_launches() as launches:
            graph.replay()
        assert torch.equal(out, 2 * (x + 1))
        assert [launch.kernel for launch in launches] == ["doubled"]


@triton.jit
def meet(own_flag, other_flag):
    tl.atomic_xchg(own_flag, 1)
    while tl.atomic_add(other_flag, 0) == 0:
        pass


def test_kernels_on_two_streams_can_wait_for_each_other():
    flags = [torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2)]
    with pytest.raises(RuntimeError, match="deadlock"):
        meet[(1,)](*flags)
    flags[0].zero_()
    with gpusim.concurrent_streams():
        for pair in (flags, flags[::-1]):
            with torch.cuda.stream(torch.cuda.Stream()):
                meet[(1,)](*pair)
    assert torch.cat(flags).tolist() == [1, 1]


def test_the_host_cannot_pass_for_the_device():
    with pytest.raises(RuntimeError, match="same device"):
        randn(4) + torch.ones(4)
    with pytest.raises(ValueError, match="cpu tensor"):
        doubled[(1,)](torch.ones(4), randn(4), 4)


def test_nothing_can_pass_for_a_measurement():
    assert torch.cuda.get_device_name().startswith("Simulated")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    assert start.elapsed_time(end) == end.elapsed_time(start) == 1000
