"""Reads the scales that a checkpoint was calibrated with for an fp8 KV cache."""

import torch
from torch import Tensor

from fusedops.checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint
from fusedops.checkpoints.sharding import Span

# Under the attention module, as compressed-tensors, ModelOpt and older tools name them.
_NAMES = (
    *("{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "attn.{0}_scale"),
    *("{0}_proj.output_scale", "kv_scale"),
)


def read_cache_scales(
    checkpoint: Checkpoint, attention: str, heads: Span, is_required: bool
) -> list[Tensor] | None:
    """Return the scales of K and of V for these KV heads, in fp32, or None if there are none."""
    choices = [[f"{attention}.{name.format(part)}" for name in _NAMES] for part in "kv"]
    names = [next((name for name in each if name in checkpoint), each[0]) for each in choices]
    if not is_required and not any(name in checkpoint for name in names):
        return None
    scales = []
    for name in names:
        stored = checkpoint.read_unchecked(name)
        if stored.dtype not in FLOAT_DTYPES or stored.numel() not in (1, heads.size):
            checkpoint.fail(name, f"is not one float, or one for each of {heads.size} KV heads")
        scale = stored.to(torch.float32).flatten().expand(heads.size)
        if not (scale.isfinite() & (scale > 0)).all():
            checkpoint.fail(name, "holds a scale that is not positive and finite")
        scales.append(scale[heads.as_slice()].contiguous())
    return scales
