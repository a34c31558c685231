"""Ops on DTensors, and under torch's tensor and sequence parallelism."""

import copy
import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fusedops
from tests.op_calls import EXAMPLES
from tests.ranks import run_ranks
from tests.support import as_tuple, needs_triton

# For each example, cuts of its arguments that an op must take with no communication.
FREE_CUTS = {
    "rms_norm": [(0, None)],
    "add_rms_norm": [(0, 0, None)],
    "swiglu": [(0, 0), (1, 1)],
    "geglu": [(0,)],
    "rope": [(0, 0, 0, None, None), (1, 1, None, None, None)],
    "packed_attention": [(1, 1, 1, None)],
    "paged_attention": [(1, 2, 2, None, None, None)],
    "merge_attention": [(0, 0, 0, 0), (1, 1, 1, 1)],
    "linear_logprobs": [(0, None, None, 0)],
    "dora_compose": [(0, 0, None, None), (1, 1, 0, 0)],
    "dora_with_dropout": [(0, 0, None, None, None, 0)],
    "linear_cross_entropy": [(0, None, None, 0)],
    "route": [(0,)],
    "grouped_gemm": [(None, 1, None), (1, 2, None)],
    "fused_moe": [(0, None, None, 0, 0)],
}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def outputs_and_gradients(example, args):
    args = list(args)
    leaves = [args[index].detach().requires_grad_() for index in example.differentiable]
    for index, leaf in zip(example.differentiable, leaves, strict=True):
        args[index] = leaf
    outputs = [whole(out) for out in as_tuple(example.function(*args))]
    loss = sum(out.sin().sum() for out in outputs if out.requires_grad)
    return [*outputs, *map(whole, torch.autograd.grad(loss, leaves))]


def check_ops(rank, size):
    mesh = init_device_mesh("cpu", (size,))

    def distributed(args, dims):
        placements = ([Replicate() if dim is None else Shard(dim)] for dim in dims)
        return list(map(distribute_tensor, args, itertools.repeat(mesh), placements))

    for name, cuts in FREE_CUTS.items():
        example = EXAMPLES[name]
        args = [arg.cpu() for arg in example.args()]  # five tokens, so that shards are uneven
        expected = outputs_and_gradients(example, args)
        for dims in cuts:
            shards = distributed(args, dims)
            with torch.no_grad(), CommDebugMode() as traffic:
                example.function(*shards)
            # A mean adds up the ranks' counts of tokens.
            assert traffic.get_total_counts() == (name == "linear_cross_entropy"), (name, dims)
        # Cuts that fit no rule must be redistributed, and give the same result.
        for dims in (*cuts, [arg.ndim - 1 for arg in args]):
            actual = outputs_and_gradients(example, distributed(args, dims))
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, msg=f"{name} {dims}")

    x = distribute_tensor(torch.ones(1, 2, 16), mesh, [Shard(1)])
    cache = distribute_tensor(torch.ones(1, 1, 2, 16), mesh, [Replicate()])
    slots = distribute_tensor(torch.zeros(1, dtype=torch.int32), mesh, [Replicate()])
    # Redistributing would write into a copy of the cache.
    with pytest.raises(NotImplementedError, match="sharding strategy"):
        fusedops.append_kv(x, x, cache, cache, slots)


@pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=[needs_triton, pytest.mark.slow])]
)
def test_each_op_gives_its_unsharded_result(backend):
    run_ranks(check_ops, 2, backend=backend)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = fusedops.nn.RMSNorm(16)
        self.gate, self.up, self.down = (torch.nn.Linear(16, 16, bias=False) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        return self.down(fusedops.swiglu(self.gate(normed), self.up(normed)))


def check_sequence_parallel(rank, size, is_compiled):
    mesh, stock, x = init_device_mesh("cpu", (size,)), Block(), torch.randn(2, 6, 16)
    column = {"input_layouts": Shard(1), "use_local_output": False}
    plan = {
        "norm": SequenceParallel(),
        "gate": ColwiseParallel(**column),
        "up": ColwiseParallel(**column),
        "down": RowwiseParallel(),
    }
    parallel = parallelize_module(copy.deepcopy(stock), mesh, plan)
    if is_compiled:
        parallel.compile(backend="aot_eager", fullgraph=True)
    results = []
    for model, inputs in ((stock, x), (parallel, x.chunk(size, 1)[rank])):
        y = model(inputs)
        y.square().sum().backward()
        results.append([y + 0, *(whole(parameter.grad) for parameter in model.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("backend", "is_compiled"),
    [("reference", True), pytest.param("triton", False, marks=needs_triton)],
)
def test_a_block_under_tensor_and_sequence_parallelism(backend, is_compiled):
    run_ranks(check_sequence_parallel, 2, is_compiled, backend=backend)
