"""flash-attn's rotary position embedding (RoPE), on `fusedops.rope`."""

import contextlib

import torch
from torch import Tensor, nn

from fusedops.integrations.flash_attn._convert import arange_like, rotate
from fusedops.runtime.checks import check_shape

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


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
    return _overwrite(x, out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Apply RoPE in place to Q and K in qkv [B, S, 3, H, D], or [B, S, Hq + 2 * Hkv, D] for GQA.

    The second layout needs ``num_heads_q``. ``cos_k`` and ``sin_k`` give K tables of its own.
    """
    if qkv.ndim == 5:
        check_shape("qkv", qkv, B=None, S=None, QKV=3, H=None, D=None)
        num_heads_q = qkv.shape[3]
    else:
        check_shape("qkv", qkv, B=None, S=None, heads=None, D=None)
    heads = qkv.flatten(2, -2)
    num_heads = heads.shape[2]
    if num_heads_q is None or not 0 < num_heads_q < num_heads or (num_heads - num_heads_q) % 2:
        raise ValueError(
            f"num_heads_q is {num_heads_q}, expected Hq where Hq + 2 * Hkv = {num_heads}"
        )
    num_heads_kv = (num_heads - num_heads_q) // 2
    q, k, v = heads.split([num_heads_q, num_heads_kv, num_heads_kv], 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwrite(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Apply RoPE in place to K in kv [B, S, 2, H, D]."""
    check_shape("kv", kv, B=None, S=None, KV=2, H=None, D=None)
    k, v = kv.unbind(2)
    k = apply_rotary_emb(k, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwrite(kv, torch.stack([k, v], 2))


def _overwrite(x: Tensor, rotated: Tensor) -> Tensor:
    """Copy `rotated` into `x`, and return a tensor that has its values and its gradient."""
    if not (x.is_leaf and x.requires_grad):
        with contextlib.suppress(RuntimeError):
            return x.copy_(rotated)
    # Autograd forbids writing to a leaf, or to one of `unbind`'s views, and flash-attn does both.
    x.data.copy_(rotated.detach())
    return rotated


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair of features (a, b) into (-b, a)."""
    pair_dim = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
    return torch.stack([-second, first], pair_dim).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Apply RoPE to x [B, S, H, D] in plain PyTorch. The tables are [S, R / 2] or [B, S, R / 2]."""
    cos, sin = (
        torch.stack([table, table], -1 if interleaved else -2).flatten(-2).unsqueeze(-2)
        for table in (cos, sin)
    )
    pairs, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat([pairs * cos + rotate_half(pairs, interleaved) * sin, rest], -1)


class RotaryEmbedding(nn.Module):
    """RoPE on the first `dim` features of each head, with tables that grow as needed."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if scale_base is not None:
            raise NotImplementedError(f"scale_base is {scale_base}, and xPos isn't supported")
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        # No buffer, since `module.half()` would round it.
        self._tables = torch.empty(2, 0, dim // 2, device=device)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate ``qkv`` in place, like `apply_rotary_emb_qkv_`. With ``kv``, ``qkv`` is Q alone.

        With a tensor as ``seqlen_offset``, pass ``max_seqlen`` to save a host sync.
        """
        if max_seqlen is None:
            offset = seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset
            max_seqlen = int(offset) + max(qkv.shape[1], 0 if kv is None else kv.shape[1])
        cos, sin = self._tables_for(max_seqlen, qkv.device)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, None, None, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)

    def _tables_for(self, length: int, device: torch.device) -> Tensor:
        """Return fp32 cos and sin [2, at least `length`, dim / 2]."""
        if self._tables.shape[1] < length or self._tables.device != device:
            # Backward can't save a tensor that was made in inference mode.
            with torch.inference_mode(False):
                exponents = torch.arange(0, self.dim, 2, device=device).float() / self.dim
                # Twice the length, so that decoding doesn't rebuild them at every step.
                angles = torch.arange(2 * length, device=device)[:, None] / self.base**exponents
                self._tables = torch.stack([angles.cos(), angles.sin()])
        return self._tables
