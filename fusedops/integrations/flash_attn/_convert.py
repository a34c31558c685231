"""Converts flash-attn's arguments to those of the attention ops, and their results back."""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor

from fusedops.attention.ops import rope

WindowSize = Sequence[int] | Tensor
# The last is flash-attn's attention probabilities, which it fills only under dropout.
OutputAndLse = tuple[Tensor, Tensor, None]


class AttentionOptions(TypedDict):
    """The keyword arguments that `packed_attention` and `paged_attention` share."""

    causal: bool
    scale: float | None
    window: tuple[int, int]
    softcap: float | None
    alibi_slopes: Tensor | None
    batch_invariant: bool


def attention_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool = False,
) -> AttentionOptions:
    """Translate flash-attn's options, whose numbers may also be tensors or numpy scalars."""
    if len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}, expected (left, right)")
    left, right = (max(_python_number(side), -1) for side in window_size)
    return {
        "causal": bool(causal),
        "scale": None if softmax_scale is None else float(softmax_scale),
        "window": (left, right),
        "softcap": float(softcap) if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
        "batch_invariant": bool(deterministic),
    }


def _python_number(value: int | Tensor) -> int:
    # int() would accept 2.5, which the op should refuse.
    return value.item() if hasattr(value, "item") else value  # type: ignore[return-value]


def check_no_dropout(dropout_p: float) -> None:
    """Raise unless `dropout_p` is 0."""
    if dropout_p != 0:
        raise NotImplementedError(
            f"dropout_p is {dropout_p}, and attention dropout isn't supported"
        )


def arange_like(count: int, like: Tensor) -> Tensor:
    """Return int32 0 to count - 1 on `like`'s device."""
    return torch.arange(count, dtype=torch.int32, device=like.device)


def uniform_cu_seqlens(x: Tensor) -> Tensor:
    """Return the `cu_seqlens` of x [B, S, ...] once it is flattened to [B * S, ...]."""
    return arange_like(x.shape[0] + 1, x) * x.shape[1]


def rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Apply RoPE to x [..., H, D] alone, at positions [...]."""
    tokens = x.flatten(0, -3)
    no_keys = tokens[:, :0]
    rotated, _ = rope(tokens, no_keys, positions.flatten(), cos, sin, interleaved=bool(interleaved))
    return rotated.view(x.shape)


def flash_lse(lse: Tensor) -> Tensor:
    """Lay out lse [..., S, H] as flash-attn does: [..., H, S], and +inf for a row with no keys."""
    return lse.masked_fill(lse.isneginf(), torch.inf).mT.contiguous()
