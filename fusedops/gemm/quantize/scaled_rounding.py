"""Chooses the scales and codes of a uint4, FP4 or FP8 weight. It runs once, in plain PyTorch."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.gemm.formats import mxfp4, nvfp4
from fusedops.gemm.formats.fp8 import fp8_weight
from fusedops.gemm.formats.minifloats import E2M1, E4M3, decode_e8m0, encode_e8m0
from fusedops.gemm.formats.packing import MIN_ABSMAX, pad_to
from fusedops.gemm.formats.tensors import QuantizedWeight
from fusedops.gemm.formats.uint4 import uint4_weight
from fusedops.gemm.quantize.gptq import InverseHessian, gptq_round, inverse_hessian
from fusedops.gemm.quantize.smoothing import VALUES_PER_SLICE, unit_rows
from fusedops.runtime.sizes import ceil_div

_UINT4_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
# e4m3 codes around the scale that maps a group's largest value to 6. Five above, it maps to 4.
_NVFP4_OFFSETS = (0, -2, -1, 1, 2, 3, 4, 5, 6)


class Grid(NamedTuple):
    """Each group's levels, which are ``step * (nearest(value / step + zero) - zero)``."""

    steps: Tensor  # [rows, groups]
    zeros: Tensor


def round_uint4(w: Tensor, group_size: int | None, inputs: Tensor | None) -> QuantizedWeight:
    def grids(groups: Tensor, rows: slice) -> Iterable[Grid]:
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        for clip in _UINT4_CLIPS:
            steps = (high * (clip / 15) - low * (clip / 15)).clamp(min=MIN_ABSMAX)
            steps = steps.bfloat16().float()
            yield Grid(steps, (-low * clip / steps).round().clamp(0, 15))

    levels, grid = _round(w, group_size, grids, lambda v: v.round().clamp(0, 15), inputs)
    scales, zeros = grid.steps.bfloat16(), grid.zeros.to(torch.uint8)
    return uint4_weight(levels.to(torch.uint8), scales, zeros, group_size=group_size)


def round_nvfp4(w: Tensor, group_size: int | None, inputs: Tensor | None) -> QuantizedWeight:
    # One for each matrix, as checkpoints have it. The largest value still has room to map to 4.
    row_absmax = pad_to(w.abs().amax(-1), max(w.shape[-2], 1))
    absmax = row_absmax.amax(-1, keepdim=True).float().clamp(min=MIN_ABSMAX)
    global_scales = (absmax * (1.5 / nvfp4.LARGEST)).expand(w.shape[:-1])

    def grids(groups: Tensor, rows: slice) -> Iterable[Grid]:
        units = global_scales.flatten()[rows, None]
        usual = E4M3.encode(groups.abs().amax(-1) / (units * E2M1.largest)).int()
        for offset in _NVFP4_OFFSETS:
            steps = E4M3.decode((usual + offset).clamp(1, 126)) * units
            yield Grid(steps, torch.zeros_like(steps))

    levels, grid = _round(w, nvfp4.GROUP_SIZE, grids, E2M1.nearest, inputs)
    scales = E4M3.encode(grid.steps / global_scales[..., None]).view(torch.float8_e4m3fn)
    input_scale = None
    if inputs is not None:
        input_scale = inputs.abs().max().float() / nvfp4.LARGEST
        input_scale = input_scale if inputs.is_meta or input_scale > MIN_ABSMAX else None
    return nvfp4.nvfp4_weight(E2M1.encode(levels), scales, global_scales, input_scale=input_scale)


def round_mxfp4(w: Tensor, group_size: int | None, inputs: Tensor | None) -> QuantizedWeight:
    def grids(groups: Tensor, rows: slice) -> Iterable[Grid]:
        exponents = encode_e8m0(groups.abs().amax(-1).clamp(min=MIN_ABSMAX))
        for below in (2, 1, 3):  # the first is the standard's
            steps = decode_e8m0(exponents - below)
            yield Grid(steps, torch.zeros_like(steps))

    levels, grid = _round(w, mxfp4.GROUP_SIZE, grids, E2M1.nearest, inputs)
    return mxfp4.mxfp4_weight(E2M1.encode(levels), encode_e8m0(grid.steps))


def round_fp8(w: Tensor, group_size: int | None, inputs: Tensor | None) -> QuantizedWeight:
    def grids(groups: Tensor, rows: slice) -> Iterable[Grid]:
        steps = groups.abs().amax(-1).clamp(min=MIN_ABSMAX) / E4M3.largest
        yield Grid(steps, torch.zeros_like(steps))

    levels, grid = _round(w, group_size, grids, E4M3.nearest, inputs)
    values = E4M3.encode(levels).view(torch.float8_e4m3fn)
    if group_size is None:
        return fp8_weight(values, grid.steps[..., 0])
    return fp8_weight(values, grid.steps, block=(1, group_size))


class Rounder(NamedTuple):
    round: Callable[[Tensor, int | None, Tensor | None], QuantizedWeight]
    group_sizes: tuple[int | None, ...]  # the first is the default


# What `quantize_weight` offers beside int4.
ROUNDERS = {
    "uint4": Rounder(round_uint4, (128, 32, 64, None)),
    "nvfp4": Rounder(round_nvfp4, (nvfp4.GROUP_SIZE,)),
    "mxfp4": Rounder(round_mxfp4, (mxfp4.GROUP_SIZE,)),
    "fp8": Rounder(round_fp8, (128, 32, 64, None)),
}


def _round(
    w: Tensor,
    group_size: int | None,
    grids: Callable[[Tensor, slice], Iterable[Grid]],
    nearest: Callable[[Tensor], Tensor],
    inputs: Tensor | None,
) -> tuple[Tensor, Grid]:
    """Give each group the grid that loses least, and round to it. The levels come back in bf16."""
    matrix, k = w.flatten(0, -2), w.shape[-1]
    size = group_size or k
    width, importance = ceil_div(k, size) * size, matrix.new_ones(k, dtype=torch.float32)
    h_inverse: InverseHessian | None = None
    if inputs is not None:
        h_inverse = inverse_hessian(inputs, importance, 1)
        power = torch.stack([rows.square().sum(0) for rows in unit_rows(inputs)]).sum(0)
        importance = (power / (power.mean() + 1e-30) + 0.02).sqrt()
    importance = pad_to(importance, width).view(-1, size)

    pieces = []
    for start in range(0, max(len(matrix), 1), VALUES_PER_SLICE // k):
        rows = slice(start, start + VALUES_PER_SLICE // k)
        values = matrix[rows].float()
        groups = pad_to(values, width).unflatten(1, (-1, size))
        tried, errors = list(grids(groups, rows)), []
        for steps, zeros in tried:
            scaled = groups / steps[..., None] + zeros[..., None]
            lost = (scaled - nearest(scaled)) * importance
            errors.append(torch.linalg.vector_norm(lost, dim=-1) * steps)
        best = torch.stack(errors, -1).argmin(-1, keepdim=True)
        grid = [torch.stack(each, -1).gather(-1, best)[..., 0] for each in zip(*tried, strict=True)]
        steps, zeros = (each.repeat_interleave(size, 1)[:, :k] for each in grid)
        if h_inverse is None:
            levels = nearest(values / steps + zeros)
        else:
            levels = gptq_round(values + zeros * steps, steps, h_inverse, nearest)
        pieces.append((levels.bfloat16(), *grid))
    levels, steps, zeros = (
        torch.cat(each).unflatten(0, w.shape[:-1]) for each in zip(*pieces, strict=True)
    )
    return levels, Grid(steps, zeros)
