"""The warp-specialised backward kernel, on an H100 or a simulated one."""

import pytest
import torch

import fusedops
import gpusim
from fusedops.attention.kernels.backward import sm90
from fusedops.runtime import launch, trials
from fusedops.runtime.trials import forced_verdict
from fusedops.runtime.verdicts import stored_verdicts
from tests.attention.plain import packed_inputs
from tests.attention.test_hopper import FACTS, FEW_SMS, interleaved
from tests.attention.test_packed import check
from tests.support import ints, randn, slow_after

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not FACTS.has_wgmma, reason="needs Hopper"),
    pytest.mark.usefixtures("kernels"),
]

# Whole and ragged tiles, a chunk, no queries, no keys, and queries before the first key.
LENGTHS = [(260, 260), (70, 300), (0, 9), (5, 0), (1, 128), (140, 30)]


@pytest.fixture
def runs(monkeypatch):
    """The kernel runs with no trial on three SMs, and this lists its number of head splits."""
    monkeypatch.setattr(launch, "query_gpu", lambda index: FEW_SMS)
    splits, kernel = [], sm90.TRIAL.kernel
    monkeypatch.setattr(sm90.TRIAL, "kernel", lambda *x: (splits.append(x[-1]), kernel(*x))[1])
    with forced_verdict(True):
        yield splits


@pytest.mark.parametrize(
    ("head_dim", "heads", "dtype", "window"),
    slow_after(
        1,
        (128, (6, 2), torch.bfloat16, None),
        (128, (2, 2), torch.float16, (100, 3)),
        (64, (2, 2), torch.float16, None),
        (64, (3, 1), torch.bfloat16, (0, 0)),
        (256, (4, 1), torch.bfloat16, None),
        (256, (4, 2), torch.float16, (70, 0)),
    ),
)
def test_gradients(runs, head_dim, heads, dtype, window):
    inputs = packed_inputs(LENGTHS, heads, (head_dim, head_dim), dtype, padding=3)
    for seed, causal in enumerate([True, False]):
        with interleaved(seed):
            check(inputs, causal, window=window, sinks=None if window is None else randn(heads[0]))
    assert runs == [1, 1]


@pytest.mark.slow
def test_one_sequence_on_one_kv_head_shares_out_its_query_heads(runs):
    with interleaved():
        check(packed_inputs([(300, 300)], (6, 1), (128, 128), torch.bfloat16))
    assert runs == [3]


@pytest.mark.slow
def test_autocast_leaves_the_sum_over_head_splits_in_the_inputs_dtype(runs, monkeypatch):
    """Autograd would cast it back, but a compiled graph trusts the op's declared dtypes."""
    results, kernel = [], sm90.TRIAL.kernel
    monkeypatch.setattr(sm90.TRIAL, "kernel", lambda *x: (results.append(kernel(*x)), *results)[1])
    *leaves, starts, _ = packed_inputs([(300, 300)], (6, 1), (128, 128), torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        out = fusedops.packed_attention(*(x.requires_grad_() for x in leaves), starts, causal=True)
        out.backward(out.detach())
    assert runs == [3]
    assert {grad.dtype for grad in results[0]} == {torch.bfloat16}


def test_keys_that_pad_a_block_stay_out_of_dq_when_every_score_is_very_low(runs):
    q, k, v, *starts = packed_inputs([(400, 5)] * 3, (6, 2), (128, 128), torch.bfloat16)
    check((q / 8 + 4, k / 8 - 4, v, *starts), causal=False)
    assert runs


@pytest.mark.slow
def test_tensors_may_lie_by_head_or_be_views_of_one(runs):
    q, k, v, *starts = packed_inputs([(150, 150)] * 3, (6, 2), (128, 128), torch.bfloat16)
    by_head = q.transpose(0, 1).contiguous().transpose(0, 1)
    check((by_head, *torch.cat([k, v], 2).chunk(2, 2), *starts))
    assert runs == [1]


def test_a_nan_stays_in_its_own_sequence(runs):
    *leaves, starts, _ = packed_inputs([(100, 100)] * 3, (6, 2), (128, 128), torch.bfloat16)
    for leaf in leaves:
        leaf[100:200] = torch.nan
        leaf.requires_grad_()
    out = fusedops.packed_attention(*leaves, starts, causal=False)
    for grad in torch.autograd.grad(out, leaves, out.detach()):
        assert (
            grad.isnan().flatten(1).any(1).tolist() == [False] * 100 + [True] * 100 + [False] * 100
        )
    assert runs


@pytest.mark.slow
def test_unchecked_garbage_stays_inside_the_arguments_and_ends(runs):
    *leaves, _, _ = packed_inputs([(200, 300)], (6, 2), (128, 128), torch.bfloat16)
    garbage = ints([-(2**31), -1, 0, 3, 90, 177, 2**31 - 1])
    for _ in range(8):
        starts = garbage[torch.randint(7, (2, 4))]
        out = fusedops.packed_attention(*(x.requires_grad_() for x in leaves), *starts, causal=True)
        out.backward(out.detach())
    torch.cuda.synchronize()
    assert len(runs) == 8


@pytest.mark.simulator
@pytest.mark.parametrize("wait", ["mbarrier.try_wait", "fence.proxy", "wgmma.wait_group"])
def test_it_fails_without_any_one_kind_of_wait(runs, wait):
    *leaves, starts, key_starts = packed_inputs(LENGTHS, (6, 2), (128, 128), torch.bfloat16)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    out = fusedops.packed_attention(*leaves, starts, key_starts, causal=True)
    with gpusim.omitting(wait), pytest.raises(RuntimeError, match="backward_hopper_kernel"):
        out.backward(out.detach())


@pytest.mark.slow
def test_it_wins_its_trial_by_default_and_stays_out_of_deterministic_mode(monkeypatch, request):
    monkeypatch.setattr(launch, "query_gpu", lambda index: FEW_SMS)
    monkeypatch.setattr(trials, "_milliseconds", lambda *_: [1.0, 1.0])
    inputs = packed_inputs([(150, 150)] * 3, (6, 2), (128, 128), torch.bfloat16)
    check(inputs)
    verdicts = {subject.kernel: verdict.wins for subject, verdict in stored_verdicts(0)}
    assert verdicts == {"Hopper attention": True, "Hopper attention backward": True}
    monkeypatch.setattr(sm90.TRIAL, "kernel", None)
    q = inputs[0].requires_grad_()
    fusedops.packed_attention(
        q, q, q, inputs[3], causal=True, batch_invariant=True
    ).sum().backward()
    request.getfixturevalue("deterministic")
    check(inputs)
