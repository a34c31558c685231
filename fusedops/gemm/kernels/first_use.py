"""Compares sm_100's FP4 GEMM with its portable twin, the first time that a kernel is used.

The simulator can't execute tensor memory, so this is the only check that the kernel has had.
"""

import warnings
from collections.abc import Hashable

import torch
from torch import Tensor

from fusedops.gemm.float_configs import PORTABLE, float_config_for
from fusedops.gemm.formats.base import FP4_MMA, PackedInput, PackedWeight
from fusedops.gemm.kernels.float_gemm import float_gemm
from fusedops.gemm.kernels.quantize_floats import quantize_floats
from fusedops.runtime.launch import device_facts
from fusedops.runtime.pdl import pdl_options

_PROBE_ROWS = 300  # several tiles, and a ragged one
_agrees: dict[Hashable, bool] = {}


def checked_fp4_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, dtype: torch.dtype, source: Tensor | None
) -> Tensor:
    """A graph capture allows no comparison, so until there has been one it gets the twin."""
    m, facts = x.row_scales.numel(), device_facts(x.values)
    config = float_config_for(m, w, FP4_MMA, 4, facts)
    uses_pdl = pdl_options(x.values, m)["USE_PDL"]
    kernel = facts.name, w.shape, config, uses_pdl, dtype, None if bias is None else bias.dtype
    if kernel not in _agrees:
        if x.values.is_meta or m * w.shape[0] == 0:  # it is only compiled, or has nothing to do
            return float_gemm(x, w, bias, dtype, source, FP4_MMA)
        if torch.cuda.is_current_stream_capturing():
            return float_gemm(x, w, bias, dtype, source, PORTABLE)
        _agrees[kernel] = _agrees_with_twin(m, w, bias, dtype)
        if not _agrees[kernel]:
            warnings.warn(
                f"the NVFP4 kernel for a weight {list(w.shape)} differs from its portable twin on "
                f"{facts.name}: running the slower twin. Please report this",
                stacklevel=2,
            )
    return float_gemm(x, w, bias, dtype, source, FP4_MMA if _agrees[kernel] else PORTABLE)


def _agrees_with_twin(m: int, w: PackedWeight, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """It multiplies noise, since a first call is often a warm-up on zeros."""
    shape = min(m, _PROBE_ROWS), w.in_features
    noise = torch.randn(shape, generator=torch.Generator(), device="cpu")
    rows = noise.to(w.codes.device)[torch.arange(m, device=w.codes.device) % len(noise)]
    x = quantize_floats(rows, w.format, w.group_size, None)
    native, twin = (float_gemm(x, w, bias, dtype, None, loop) for loop in (FP4_MMA, PORTABLE))
    # Both add the same exact products, in another order, and then round to `dtype`.
    tolerance = max(2 * torch.finfo(dtype).eps, 2**-12) * twin.abs().max().float()
    return bool((native - twin).abs_().max() <= tolerance)
