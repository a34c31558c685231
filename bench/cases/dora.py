"""A DoRA layer of PEFT's at a high rank, with and without `fusedops.patch`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fusedops
from bench.case import Case, Settings
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import LLAMA_3_8B, LLAMA_3_70B
from fusedops.devtools.timing import Call
from fusedops.devtools.workloads import Trained

_RANK = 384


def cases(settings: Settings) -> Iterator[Case]:
    rank = 8 if settings.smoke else _RANK
    for model in settings.models(LLAMA_3_8B, LLAMA_3_70B):
        n, k = model.intermediate, model.hidden
        # PEFT keeps adapters in fp32 unless told otherwise, and trainers run them under autocast.
        for adapters, train in (("fp32", True), ("bf16", True), ("bf16", False)):
            name = f"{adapters}-adapters/{'train' if train else 'forward'}"
            for tokens in settings.sizes(4096):
                step = partial(_step, adapters == "fp32", train)
                yield Case(
                    f"dora layer/{model.name}/up_proj-rank-{rank}/{name}",
                    tokens,
                    partial(_tensors, tokens, n, k, rank),
                    partial(step, True),
                    {"peft": partial(step, False)},
                    flops=2 * tokens * ((1 + train) * n * k + (1 + 2 * train) * rank * (n + k)),
                )


def _tensors(tokens: int, n: int, k: int, rank: int, make: Inputs) -> list[Tensor]:
    return [make.normal(tokens, k), make.weight(n, k), make.weight(rank, k), make.weight(n, rank)]


def _step(in_fp32: bool, train: bool, is_patched: bool, tensors: list[Tensor]) -> Call:
    import peft

    x, weight, lora_a, lora_b = tensors
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    config = peft.LoraConfig(
        r=len(lora_a), lora_alpha=len(lora_a) // 8, target_modules=["0"], use_dora=True
    )
    model: Any = peft.get_peft_model(nn.Sequential(linear), config, autocast_adapter_dtype=in_fp32)
    layer = model.get_base_model()[0]
    with torch.no_grad():
        layer.lora_A.default.weight.copy_(lora_a)
        layer.lora_B.default.weight.copy_(lora_b)
    if is_patched:
        fusedops.patch(model)
    x = x.detach().requires_grad_(train)
    leaves = [x, *(each for each in layer.parameters() if each.requires_grad)]

    def call() -> Any:
        autocast = torch.autocast(
            "cuda" if x.is_cuda else "cpu", x.dtype, in_fp32, cache_enabled=False
        )
        with torch.set_grad_enabled(train), autocast:
            y = layer(x)
        return Trained((y.detach(),), torch.autograd.grad(y, leaves, y.detach())) if train else y

    return call
