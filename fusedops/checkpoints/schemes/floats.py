# mypy: disable-error-code="valid-type"
"""What several schemes share: the layouts of NVFP4, MXFP4 and FP8 weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops.checkpoints.schemes.layer import StoredLayer, take_rows, whole_groups
from fusedops.checkpoints.sharding import Span, total_size
from fusedops.gemm.ops import (
    QuantizedWeight,
    fp8_weight,
    mxfp4_weight,
    nvfp4_weight,
    unpack_nibbles,
)
from fusedops.runtime.sizes import ceil_div

NVFP4_GROUP, MXFP4_GROUP, FP8_K_UNIT = 16, 32, 32
_E8M0_NAN = 255


def read_nvfp4(
    layer: StoredLayer,
    key: str,
    n: Sequence[Span],
    k: Span,
    global_scale: Tensor,
    input_scale: Tensor | None,
) -> QuantizedWeight:
    """Read the codes under `key`, and "weight_scale". With no `input_scale` it is weight-only."""
    rows = total_size(n)
    pairs = layer.read(key, [rows, ceil_div(k.size, 2)], torch.uint8)
    scales = layer.scales(
        "weight_scale", [rows, ceil_div(k.size, NVFP4_GROUP)], torch.float8_e4m3fn
    )
    return nvfp4_weight(
        _codes(pairs, n, k),
        take_rows(scales[:, k.as_slice(NVFP4_GROUP)], n),
        global_scale,
        input_scale=input_scale,
        act_bits=16 if input_scale is None else 4,
    )


def read_mxfp4(
    layer: StoredLayer, pairs: Tensor, scales_key: str, n: Sequence[Span], k: Span
) -> QuantizedWeight:
    """Read the scales for `pairs`, which is uint8 [..., N, K / 2]."""
    shape, k = [*pairs.shape[:-1], ceil_div(k.size, MXFP4_GROUP)], whole_groups(k, MXFP4_GROUP)
    scales = layer.read(scales_key, shape, torch.uint8, torch.float8_e8m0fnu).view(torch.uint8)
    scales = take_rows(scales[..., k.as_slice(MXFP4_GROUP)], n)
    if (scales == _E8M0_NAN).any():
        layer.fail(scales_key, "holds a NaN")
    return mxfp4_weight(_codes(pairs, n, k), scales)


def read_fp8(
    layer: StoredLayer,
    n: Sequence[Span],
    k: Span,
    scales: Tensor,
    block: tuple[int, int] | None,
    input_scale: Tensor | None = None,
    act_bits: int = 8,
) -> QuantizedWeight:
    """Read "weight". `scales` has one value for each block, or without blocks is [N] or [1]."""
    rows = total_size(n)
    values = layer.read("weight", [rows, k.size], torch.float8_e4m3fn)
    if block is None:
        scales = take_rows(scales.expand(rows), n, 0)
    else:
        # A rank's rows, or a projection's, may start inside a block.
        k = whole_groups(k, block[1])
        blocks = torch.arange(rows, device=scales.device) // block[0]
        scales = take_rows(scales[blocks, k.as_slice(block[1])], n)
        block = (1, block[1])
    values = take_rows(values[:, k.as_slice()], n)
    return fp8_weight(values, scales, block=block, input_scale=input_scale, act_bits=act_bits)


def _codes(pairs: Tensor, n: Sequence[Span], k: Span) -> Tensor:
    return unpack_nibbles(take_rows(pairs[..., k.as_slice(2)], n))[..., : k.length]
