"""What the card does at best: a large copy, and large GEMMs on the tensor and CUDA cores."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from bench.case import Case, Settings
from fusedops.devtools.inputs import Inputs

COPY, GEMM, INT8_GEMM = "ceiling/copy", "ceiling/bf16-gemm", "ceiling/int8-gemm"
FP32_GEMM = "ceiling/fp32-gemm"


def cases(settings: Settings) -> Iterator[Case]:
    values, side = (2**10, 32) if settings.smoke else (2**29, 8192)

    def matrices(make: Inputs) -> tuple[Tensor, Tensor]:
        return make.normal(side, side), make.normal(side, side).T

    def int8_matrices(make: Inputs) -> list[Tensor]:
        return [(20 * matrix).to(torch.int8) for matrix in matrices(make)]

    yield Case(COPY, values, lambda make: make.normal(values), lambda x: x.clone, nbytes=4 * values)
    flops = 2 * side**3
    yield Case(GEMM, side, matrices, lambda pair: partial(torch.mm, *pair), flops=flops)
    yield Case(INT8_GEMM, side, int8_matrices, lambda ab: partial(torch._int_mm, *ab), flops=flops)
    # True fp32 runs on the CUDA cores, whose rate beside int8's is APEX4's rho.
    yield Case(
        FP32_GEMM,
        side,
        lambda make: [matrix.float() for matrix in matrices(make)],
        lambda pair: partial(torch.mm, *pair),
        flops=flops,
    )
