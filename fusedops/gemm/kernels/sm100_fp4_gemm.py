"""The FP4 GEMM on sm_100's tensor memory, once it has beaten the portable loop in a trial.

The simulator can't execute tensor memory, so the trial is the only check that this loop has had.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.gemm.float_configs import PORTABLE, FloatConfig, float_config_for
from fusedops.gemm.formats.base import FP4_MMA, PackedInput, PackedWeight
from fusedops.gemm.kernels.float_gemm import float_gemm
from fusedops.gemm.kernels.quantize_floats import quantize_floats
from fusedops.runtime.launch import device_facts
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import clamp
from fusedops.runtime.trials import MAX_BYTES, Trial

_SCALE_BITS, _SCALE_BASE = 0x0F0F0F0F, 0x30303030  # four e4m3 scales, from 0.5 to 1.875


class ShapeClass(NamedTuple):
    n: int
    k: int
    dtype: torch.dtype
    bias: torch.dtype | None
    pdl: int
    config: FloatConfig


def fp4_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, dtype: torch.dtype, source: Tensor | None
) -> Tensor:
    m, (n, k) = x.row_scales.numel(), w.shape
    if m * n == 0:
        return float_gemm(x, w, bias, dtype, source, PORTABLE)
    shape = ShapeClass(
        n, k, dtype, None if bias is None else bias.dtype, pdl_options(x.values, m)["USE_PDL"],
        float_config_for(m, w, FP4_MMA, 4, device_facts(x.values)),
    )
    return TRIAL.run(x.values, shape, x, w, bias, dtype, source)


def _noise(
    generator: torch.Generator, x: PackedInput, w: PackedWeight, bias: Tensor | None,
    dtype: torch.dtype, source: Tensor | None,
) -> tuple[Any, ...]:
    """Any bits are valid codes. Past the memory limit it has fewer channels, and fewer tokens."""
    k, budget = w.in_features, MAX_BYTES // 8
    n = clamp(2 * budget // max(k, 2048), 1, w.shape[0])
    # With fewer than 512 tokens a prefill would be tried as a decode step, which is another binary.
    m = min(max(budget // (4 * max(n, k)), 512), x.row_scales.numel())

    def words(like: Tensor) -> Tensor:
        return like.new_empty(n, like.shape[1]).random_(-(2**31), 2**31, generator=generator)

    def normal(like: Tensor, *shape: int) -> Tensor:
        return like.new_empty(shape).normal_(generator=generator)

    weight = w._replace(
        codes=words(w.codes),
        group_scales=words(w.group_scales).bitwise_and_(_SCALE_BITS).bitwise_or_(_SCALE_BASE),
        row_scales=normal(w.row_scales, n) * k**-0.5,
    )
    tokens = quantize_floats(normal(x.row_scales, m, k), w.format, w.group_size, None)
    return tokens, weight, None if bias is None else normal(bias, n), dtype, None


TRIAL = Trial[ShapeClass](
    "Blackwell NVFP4", "gemm",
    partial(float_gemm, loop=FP4_MMA), partial(float_gemm, loop=PORTABLE), _noise,
    # Both add the same exact products, in another order, and then round.
    tolerance=lambda dtype: max(2 * torch.finfo(dtype).eps, 2**-12),
)
