"""A call whose signature has come before skips its checks and lookups, and nothing else."""

import pytest
import torch
from torch.utils import _pytree as pytree

import fusedops
from fusedops.norm.configs import NormConfig
from fusedops.runtime import replay
from fusedops.runtime.tuning import forced, lookups_of
from tests.op_calls import EXAMPLES, clone
from tests.support import counted, ints, randn


@pytest.fixture(autouse=True)
def _trace_at_once(kernels, monkeypatch):
    monkeypatch.setattr(replay, "_SIGHTINGS", 1)


def num_ready():
    return sum(len(replays.ready) for replays in replay._ALL)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "all_reduce_rms_norm"])
@torch.no_grad()
def test_a_replay_on_new_tensors_is_bit_equal(name):
    example = EXAMPLES[name]
    first, second = example.args(), example.args()
    expected = example.function(*clone(second))
    replay.forget_replays()
    example.function(*first)
    assert num_ready()
    result = example.function(*second)
    torch.testing.assert_close(
        pytree.tree_leaves(result), pytree.tree_leaves(expected), rtol=0, atol=0
    )


def test_copies_views_and_repeated_arguments_are_replayed_as_such():
    weight = randn(8)
    for make in (lambda: randn(8, 3).T, lambda: randn(2, 3, 20)[..., 5:13]):
        x = make()
        fusedops.add_rms_norm(x, x, weight)
        x, residual = make(), make()
        torch.testing.assert_close(fusedops.add_rms_norm(x, residual, weight)[1], x + residual)
    assert num_ready() == 2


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
