"""flash-attn's rotary position embedding (RoPE), on `fusedops.rope`."""

import torch
from torch import Tensor

from fusedops.integrations.flash_attn._convert import arange_like, rotate
from fusedops.runtime.checks import check_shape

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Apply RoPE to the first R features of each head.

    Args:
        x: [B, S, H, D], or [T, H, D] with ``cu_seqlens`` [B + 1].
        cos, sin: [max_position, R / 2].
        interleaved: pair neighbouring features (GPT-J), rather than the two halves (GPT-NeoX).
        inplace: copy the result into ``x``.
        seqlen_offsets: the position of each sequence's first token, as one number or [B].
        max_seqlen: accepted and not needed.
    """
    if cu_seqlens is None:
        check_shape("x", x, B=None, S=None, H=None, D=None)
        batch = x.shape[0]
        sequences = arange_like(batch, x)[:, None]
        positions = arange_like(x.shape[1], x).expand(batch, -1)
    else:
        check_shape("x", x, T=None, H=None, D=None)
        batch, tokens = cu_seqlens.shape[0] - 1, arange_like(x.shape[0], x)
        sequences = torch.bucketize(tokens, cu_seqlens[1:-1], right=True)
        positions = tokens - cu_seqlens[sequences]
    if isinstance(seqlen_offsets, Tensor):
        check_shape("seqlen_offsets", seqlen_offsets, B=batch)
        seqlen_offsets = seqlen_offsets[sequences]
    out = rotate(x, positions + seqlen_offsets, cos, sin, interleaved)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb
