"""AllReduce + RMSNorm, against the collective and then our own norm.

On one card there is one rank, and a row shows what staging and barriers cost. Under torchrun the
same cases run between the ranks.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist

import fusedops
from bench.case import Case, Settings, Unavailable
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import LLAMA_3_8B, LLAMA_3_70B
from fusedops.devtools.timing import Call


def cases(settings: Settings) -> Iterator[Case]:
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    for model in settings.models(LLAMA_3_70B, LLAMA_3_8B):
        for tokens in settings.sizes(8192, 1024, 64, 1):
            yield Case(
                f"all_reduce_rms_norm/{model.name}/{ranks}-ranks",
                tokens,
                partial(_inputs, tokens, model.hidden),
                partial(_fused, "auto" if ranks > 1 else "two_shot", False),
                {
                    "all_reduce + add_rms_norm": _collective,
                    "fusedops one_shot": partial(_fused, "one_shot", False),
                    "fusedops two_shot, sharded": partial(_fused, "two_shot", True),
                    "fusedops multimem, sharded": partial(_fused, "multimem", True),
                },
                nbytes=4 * 2 * tokens * model.hidden,
            )


def _inputs(tokens: int, hidden: int, make: Inputs) -> list[Any]:
    x = make.normal(tokens, hidden) * (1 + (dist.get_rank() if dist.is_initialized() else 0))
    return [x, make.normal(tokens, hidden), make.normal(hidden), make]


def _fused(algorithm: str, is_sharded: bool, inputs: list[Any]) -> Call:
    x, residual, weight, make = inputs
    try:
        comm = make.communicator(*x.shape, multimem=algorithm == "multimem")
    except ValueError as error:
        raise Unavailable(str(error)) from None
    if comm._link.resolve(algorithm, len(x)) == "collective":
        raise Unavailable(str(comm._link.obstacle))
    # Where the preceding GEMM would have left it. Only staging writes there.
    x = comm.buffer(len(x)).copy_(x)
    options: dict[str, Any] = {"algorithm": algorithm, "sharded_residual": is_sharded}
    return lambda: fusedops.all_reduce_rms_norm(x, residual, weight, comm, **options)[0]


def _collective(inputs: list[Any]) -> Call:
    x, residual, weight, _ = inputs
    x = x.clone()

    def call() -> Any:
        # In place, as an engine would. Only the first call's sums are compared.
        if dist.is_initialized():
            dist.all_reduce(x)
        return fusedops.add_rms_norm(x, residual, weight)[0]

    return call
