"""The host's share of a decode step: scheduling, the batch, its attention plan, and packing them.

It needs no GPU, and plans for an H100's 132 SMs at Llama-3-8B's heads.
"""

import random
from typing import Any

import pytest
import torch

from fusedops import SamplingParams
from fusedops.engine.model.batch import PlanKey
from fusedops.engine.running.runner import prepare_step
from fusedops.engine.running.sampler import sampling_row
from fusedops.engine.scheduling.layout import group_layers
from fusedops.engine.scheduling.pages import PagePool
from fusedops.engine.scheduling.scheduler import Scheduler, Sequence

_PLAN_KEYS = [PlanKey(num_heads=32, num_kv_heads=8, head_dim=128, window=None)]


@pytest.mark.parametrize(
    ("running", "waiting", "shared"),
    [(256, 0, 0), (256, 256, 0), (256, 2560, 0), (2560, 0, 0), (256, 0, 512)],
)
def test_decode_step(benchmark: Any, running: int, waiting: int, shared: int) -> None:
    rng, row = random.Random(0), sampling_row(SamplingParams(), 0, 128256)
    pool = PagePool(128 * running, group_layers([None], page_size=16))
    scheduler = Scheduler(pool, running, 2**24, caches_prefixes=True)
    for _ in range(running + waiting):
        tokens = [0] * shared + rng.choices(range(128256), k=rng.randint(100, 1024))
        scheduler.add(Sequence(tokens, 2048, row))
    scheduler.schedule()

    def fill_in_tokens() -> None:
        for sequence in scheduler.running:
            sequence.tokens[-1] = rng.randrange(128256)

    def step() -> int:
        chunks = scheduler.schedule()
        prepare_step([chunks], _PLAN_KEYS, 16, 132, running, torch.device("cpu"))
        return len(chunks)

    assert benchmark.pedantic(step, setup=fill_in_tokens, rounds=200) == running
