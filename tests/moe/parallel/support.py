"""A layer that every rank draws whole, from the same seed, and then takes its own part of."""

from dataclasses import dataclass, field

import pytest
import torch

import fusedops as fo
from tests.moe.test_experts import plain_moe
from tests.support import assert_accurate, needs_triton, randn

HIDDEN, WIDTH, TOP_K, MAX_TOKENS = 48, 32, 2, 24

every_backend = pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=needs_triton), "reference"]
)


def communicator(dtype=torch.float32, **options):
    sizes = {"max_tokens": MAX_TOKENS, "hidden": HIDDEN, "top_k": TOP_K}
    return fo.ExpertCommunicator(**sizes | {"dtype": dtype, "device": "cpu"} | options)


@dataclass
class Layer:
    counts: list  # of each rank's tokens
    x: torch.Tensor
    w_gate_up: torch.Tensor
    w_down: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor
    biases: dict = field(default_factory=dict)

    @classmethod
    def draw(cls, comm, counts, routing="even", per_rank=2, width=WIDTH, has_biases=False):
        tokens, experts, hidden = sum(counts), per_rank * len(counts), comm.hidden
        ids = {
            "even": lambda: torch.rand(tokens, experts).argsort()[:, : comm.top_k],
            "one expert": lambda: torch.full((tokens, comm.top_k), experts - 1),
            "some skipped": lambda: torch.randint(-2, experts + 2, (tokens, comm.top_k)),
            "all skipped": lambda: torch.full((tokens, comm.top_k), -1),
        }[routing]()

        def normal(*shape, std=1.0):
            return randn(*shape, dtype=comm.dtype, std=std, device=comm.device)

        biases = {"gate_up_bias": (experts, 2 * width), "down_bias": (experts, hidden)}
        return cls(
            list(counts),
            normal(tokens, hidden),
            normal(experts, 2 * width, hidden, std=hidden**-0.5),
            normal(experts, hidden, width, std=width**-0.5),
            randn(tokens, comm.top_k, device=comm.device),
            ids.to(comm.device, torch.int32),
            {name: normal(*shape) for name, shape in biases.items() if has_biases},
        )

    @property
    def floats(self):
        return self.x, self.w_gate_up, self.w_down, self.weights

    def tokens_of(self, tensor, rank):
        return tensor.split(self.counts)[rank].clone()

    def experts_of(self, tensor, rank):
        return tensor.chunk(len(self.counts))[rank].clone()

    def arguments(self, rank):
        x, weights, ids = (self.tokens_of(t, rank) for t in (self.x, self.weights, self.ids))
        experts = (self.experts_of(w, rank) for w in (self.w_gate_up, self.w_down))
        return [x, *experts, weights, ids]

    def run(self, comm, algorithm="fused", **options):
        biases = {name: self.experts_of(bias, comm.rank) for name, bias in self.biases.items()}
        arguments = self.arguments(comm.rank)
        return fo.expert_parallel_moe(*arguments, comm, algorithm=algorithm, **biases, **options)

    def check(self, y, rank, **options):
        def plain(cast):
            biases = {name: cast(bias.cpu()) for name, bias in self.biases.items()}
            floats = (cast(tensor.cpu()) for tensor in self.floats)
            return self.tokens_of(plain_moe(*floats, self.ids.cpu(), **options, **biases), rank)

        assert_accurate(y.cpu(), plain(torch.clone), plain(torch.Tensor.double))


def call_and_check(comm, counts, routing="even", algorithm="fused", **sizes):
    layer = Layer.draw(comm, counts, routing, **sizes)
    layer.check(layer.run(comm, algorithm), comm.rank)
