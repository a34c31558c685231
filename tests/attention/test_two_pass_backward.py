"""Hopper's deterministic backward: interpreted, and compiled on an H100 or a simulated one."""

import pytest
import torch

import fusedops
import gpusim
from fusedops.attention.kernels.backward import sm90_two_pass
from fusedops.runtime import launch
from fusedops.runtime.registry import trusted_arguments
from tests.attention.plain import OPTIONS, packed_inputs
from tests.attention.test_backward import backward_launches
from tests.attention.test_hopper import interleaved
from tests.attention.test_hopper_backward import LENGTHS
from tests.attention.test_packed import check
from tests.support import DEVICE, ints, slow_after, slow_except

pytestmark = [
    pytest.mark.skipif(
        not launch.device_facts(torch.empty(0, device=DEVICE)).has_wgmma, reason="needs Hopper"
    ),
    pytest.mark.usefixtures("kernels"),
]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The options of each launch of the two kernels, which every test must reach."""
    seen = []

    def record(kernel, grid, *args, **options):
        seen.append(options)
        launch.launch(kernel, grid, *args, **options)

    monkeypatch.setattr(sm90_two_pass, "launch", record)
    yield seen
    assert seen


def gradients(q, k, v, *starts, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = fusedops.packed_attention(*leaves, *starts, batch_invariant=True, **options)
    return torch.autograd.grad(out, leaves, out.detach())


every_head_size = pytest.mark.parametrize(
    ("head_dim", "heads", "dtype", "window"),
    slow_after(
        1,
        (128, (3, 1), torch.bfloat16, None),
        (64, (4, 2), torch.float16, (100, 3)),
        (256, (2, 1), torch.bfloat16, (70, 0)),
    ),
)


@every_head_size
def test_gradients(head_dim, heads, dtype, window):
    inputs = packed_inputs(LENGTHS, heads, (head_dim, head_dim), dtype, padding=3)
    for seed, causal in enumerate([True, False]):
        with interleaved(seed):
            check(inputs, causal, window=window, batch_invariant=True)


@pytest.mark.gpu
@every_head_size
def test_the_compiled_kernels_gradients(head_dim, heads, dtype, window):
    test_gradients(head_dim, heads, dtype, window)


@pytest.mark.parametrize("option", slow_except(OPTIONS, "two-sided"))
def test_options(deterministic, launches, option):
    inputs = packed_inputs([(200, 270), (3, 3)], (4, 2), (64, 64), torch.bfloat16)
    check(inputs, **OPTIONS[option]())
    assert launches[0]["HEADS"] == 1  # so few keys share out their query heads


def test_a_sequence_has_the_same_bits_in_any_batch_and_layout_whatever_its_neighbours_hold():
    *qkv, starts, _ = packed_inputs([(70, 70), (150, 150), (9, 9)], (2, 1), (64, 64), torch.half)
    alone = gradients(*(x[70:220] for x in qkv), ints([0, 150]), causal=False)
    unaligned = [torch.full_like(x, torch.nan).repeat(1, 1, 2)[..., 1:65] for x in qkv]
    for copy, x in zip(unaligned, qkv, strict=True):
        copy[70:220] = x[70:220]
    for grad, expected in zip(gradients(*unaligned, starts, causal=False), alone, strict=True):
        assert torch.equal(grad[70:220], expected)


def test_the_queries_gradient_alone_takes_one_kernel(launches):
    q, *rest = packed_inputs([(70, 90)], (2, 1), (64, 64), torch.bfloat16)
    out = fusedops.packed_attention(q.requires_grad_(), *rest, causal=True, batch_invariant=True)
    out.backward(out.detach())
    assert len(launches) == 1
    assert torch.equal(q.grad, gradients(q, *rest, causal=True)[0])


def test_keys_that_pad_a_tile_stay_out_when_every_score_is_very_low():
    q, k, v, *starts = packed_inputs([(130, 5)], (1, 1), (64, 64), torch.bfloat16)
    check((q / 8 + 4, k / 8 - 4, v, *starts), causal=False, batch_invariant=True)


@pytest.mark.slow
def test_unchecked_garbage_stays_inside_the_arguments():
    *qkv, _, _ = packed_inputs([(200, 300)], (2, 1), (64, 64), torch.bfloat16)
    garbage = ints([-(2**31), -1, 0, 3, 90, 177, 2**31 - 1])
    with trusted_arguments():
        for _ in range(8):
            grads = gradients(*qkv, *garbage[torch.randint(7, (2, 4))], causal=True)
            assert [grad.shape for grad in grads] == [x.shape for x in qkv]


def test_a_causal_pass_skips_hidden_tiles_and_writes_each_gradient_once():
    *qkv, starts, _ = (x.cpu() for x in packed_inputs([(384, 384)], (2, 1), (64, 64), torch.half))
    _, keys, queries = backward_launches(
        lambda *x: fusedops.packed_attention(*x, starts, causal=True, batch_invariant=True), *qkv
    )
    tile = 128 * 64 * 2  # bytes; of the nine pairs of such tiles, six are not hidden
    assert keys.total.loaded["q_desc"] == queries.total.loaded["k_desc"] == 2 * 6 * tile
    assert keys.total.loaded["k_desc"] == 3 * tile
    assert sum(keys.total.stored.values()) == sum(queries.total.stored.values()) == 2 * 3 * tile


@pytest.mark.simulator
@pytest.mark.parametrize("wait", ["mbarrier.try_wait", "wgmma.wait_group"])
def test_it_fails_without_any_one_kind_of_wait(wait):
    *leaves, starts, _ = packed_inputs([(300, 300)], (3, 1), (128, 128), torch.bfloat16)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    out = fusedops.packed_attention(*leaves, starts, causal=True, batch_invariant=True)
    with gpusim.omitting(wait), pytest.raises(RuntimeError, match="key_grad_tma_kernel"):
        out.backward(out.detach())
