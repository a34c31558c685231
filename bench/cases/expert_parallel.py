"""The expert-parallel layer between ranks: the fused kernel against all_to_all."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist

import fusedops
from bench.case import OURS, Case, Settings
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import QWEN3_30B_A3B, ModelShape
from fusedops.devtools.timing import Call

# Only its experts' sizes matter here.
_DEEPSEEK_V3 = dataclasses.replace(
    QWEN3_30B_A3B, name="deepseek-v3", hidden=7168, intermediate=2048, num_experts=256
)
_ALL_TO_ALL, _EAGER = "all_to_all", f"{OURS}, without a graph"


def cases(settings: Settings) -> Iterator[Case]:
    ranks = dist.get_world_size()
    for model in settings.models(QWEN3_30B_A3B, _DEEPSEEK_V3):
        for tokens in settings.sizes(128, 1024, 8) if model.num_experts % ranks == 0 else ():
            expert_values = 3 * model.hidden * model.intermediate
            every_rank = (Inputs("cpu", seed=r).routing(tokens, model)[1] for r in range(ranks))
            active = len({expert for ids in every_rank for expert in ids.flatten().tolist()})
            yield Case(
                f"expert_parallel_moe/{model.name}/{ranks}-ranks",
                tokens,
                partial(_inputs, model, tokens),
                partial(_layer, "fused"),
                {_EAGER: partial(_layer, "fused"), _ALL_TO_ALL: partial(_layer, "all_to_all")},
                # Of the mean rank.
                flops=2 * tokens * model.top_k * expert_values,
                nbytes=2 * (active * expert_values // ranks + 2 * tokens * model.hidden),
                uncaptured=(_EAGER, _ALL_TO_ALL),
            )


def _inputs(model: ModelShape, tokens: int, shared: Inputs) -> list[Any]:
    make = Inputs(shared.device, seed=dist.get_rank())
    routing = make.routing(tokens, model)
    comm = make.expert_communicator(tokens, model)
    count, hidden, width = model.num_experts // comm.world_size, model.hidden, model.intermediate
    experts = make.weight(count, 2 * width, hidden), make.weight(count, hidden, width)
    return [make.normal(tokens, hidden), *experts, *routing, comm]


def _layer(algorithm: str, inputs: list[Any]) -> Call:
    return partial(fusedops.expert_parallel_moe, *inputs, algorithm=algorithm)
