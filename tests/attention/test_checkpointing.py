"""Activation checkpointing can keep attention's result."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedops as fo
from tests.op_calls import EXAMPLES


def gradients_and_forward_runs(function, args, monkeypatch):
    """The reference reads its runs of queries once in a forward pass, and so counts the passes."""
    from fusedops.attention import reference

    passes, runs = [], reference._runs

    def counting(call, allows_cpu_flash=False):
        passes.append(allows_cpu_flash)
        return runs(call, allows_cpu_flash)

    with monkeypatch.context() as patch, fo.backend("reference"):
        patch.setattr(reference, "_runs", counting)
        grads = torch.autograd.grad(function(*args).sum(), args[:3])
    return grads, sum(passes)


@pytest.mark.parametrize(
    ("name", "is_compiled"),
    [("packed_attention", False), ("packed_attention", True), ("planned_attention", False)],
)
def test_attention_runs_once_and_the_gradients_are_the_same(name, is_compiled, monkeypatch):
    example = EXAMPLES[name]

    def layer(q, *others):
        return example.function(q.sin(), *others).square()

    def keeping(*args):
        return checkpoint(layer, *args, use_reentrant=False, context_fn=fo.keep_attention)

    if is_compiled:
        keeping = torch.compile(keeping, backend="aot_eager", fullgraph=True)
    run = partial(gradients_and_forward_runs, args=example.args(grad=True), monkeypatch=monkeypatch)
    expected, runs = run(partial(checkpoint, layer, use_reentrant=False))
    assert runs == 2
    torch.testing.assert_close(run(keeping), (expected, 1))
