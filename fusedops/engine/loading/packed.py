"""Reads 4-bit weights from a checkpoint: our own, and compressed-tensors'."""

import torch

from fusedops.engine.config import Quantization
from fusedops.engine.loading.checkpoint import Checkpoint
from fusedops.gemm.ops import STATE_KEYS, Parts, from_state, nibbles_to_codes
from fusedops.runtime.sizes import ceil_div


def read_own(checkpoint: Checkpoint, name: str, *shape: int) -> Parts:
    state = {
        key: checkpoint.raw(f"{name}.{key}") for key in STATE_KEYS if f"{name}.{key}" in checkpoint
    }
    place = checkpoint.path_of(f"{name}.codes")
    try:
        parts = from_state(state, f"{name}.")
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    if parts.codes.shape != shape:
        raise ValueError(
            f"{place}: tensor {name}.codes holds a weight of shape {list(parts.codes.shape)}, "
            f"and config.json implies {list(shape)}"
        )
    return parts


def is_compressed(checkpoint: Checkpoint, name: str) -> bool:
    return f"{name}.weight_scale" in checkpoint or f"{name}.weight_packed" in checkpoint


def read_compressed(
    checkpoint: Checkpoint, name: str, rows: int, features: int, scheme: Quantization
) -> Parts:
    """Such weights are neither rotated nor smoothed, and their group scales are floats."""
    scale_name = f"{name}.weight_scale"
    place = checkpoint.path_of(scale_name)
    if f"{name}.weight" in checkpoint:
        codes = checkpoint.read(f"{name}.weight", rows, features, types=("I8",))
        if codes.min() < -8 or codes.max() > 7:
            raise ValueError(f"{place}: tensor {name}.weight has values beyond 4 bits")
    else:
        words = checkpoint.read(
            f"{name}.weight_packed", rows, ceil_div(features, 8), types=("I32",)
        )
        codes = nibbles_to_codes(words.view(torch.uint8), features)
    if f"{name}.weight_g_idx" in checkpoint:
        raise ValueError(
            f"{place}: tensor {name}.weight_g_idx reorders groups, which is not supported"
        )

    columns = checkpoint.raw(scale_name).shape[-1:].numel()
    sizes = [size for size in sorted(scheme.group_sizes) if ceil_div(features, size) == columns]
    if not sizes and columns != 1:
        raise ValueError(
            f"{place}: tensor {scale_name} has {columns} groups for {features} features, "
            f"and config.json has group sizes {sorted(scheme.group_sizes)}"
        )
    scales = checkpoint.read(scale_name, rows, columns).float()
    if not scales.isfinite().all():
        raise ValueError(f"{place}: tensor {scale_name} holds an infinity or a NaN")
    if not sizes:
        return Parts(codes, torch.ones(rows, 1, dtype=torch.uint8), scales[:, 0], None, None, 1)
    size = min(sizes[0], 128)
    scales = scales.repeat_interleave(sizes[0] // size, 1)[:, : ceil_div(features, size)]
    return Parts(codes, scales, torch.ones(rows), None, size, 1)


def join_rows(parts: list[Parts]) -> Parts | None:
    """compressed-tensors weights end to end; None if their groups differ."""
    if len({each.group_size for each in parts}) > 1:
        return None
    codes, group_scales, row_scales = map(torch.cat, zip(*(p[:3] for p in parts), strict=True))
    return parts[0]._replace(codes=codes, group_scales=group_scales, row_scales=row_scales)
