"""flash-attn's functions for a batch of sequences of one length."""

from typing import Literal, overload

from torch import Tensor

from fusedops.attention.ops import packed_attention
from fusedops.integrations.flash_attn._convert import (
    OutputAndLse,
    WindowSize,
    attention_options,
    check_no_dropout,
    flash_lse,
    uniform_cu_seqlens,
)
from fusedops.runtime.checks import check_shape


# fmt: off
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: WindowSize = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: WindowSize = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ..., *,
    return_attn_probs: Literal[True],
) -> OutputAndLse: ...
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: WindowSize = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ...,
) -> Tensor | OutputAndLse: ...
# fmt: on
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | OutputAndLse:
    """Attention of q [B, Sq, Hq, D] over k and v [B, Sk, Hkv, D], with MQA and GQA.

    With ``return_attn_probs`` it returns (out, lse [B, Hq, Sq], None).
    """
    check_no_dropout(dropout_p)
    check_shape("q", q, B=None, Sq=None, Hq=None, D=None)
    check_shape("k", k, B=q.shape[0], Sk=None, Hkv=None, D=None)
    check_shape("v", v, B=q.shape[0], Sk=k.shape[1], Hkv=None, D=None)
    out, lse = packed_attention(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        uniform_cu_seqlens(q),
        uniform_cu_seqlens(k),
        return_lse=True,
        **attention_options(
            softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
        ),
    )
    out = out.unflatten(0, q.shape[:2])
    return (out, flash_lse(lse.unflatten(0, q.shape[:2])), None) if return_attn_probs else out


# fmt: off
@overload
def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: WindowSize = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: WindowSize = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ..., *,
    return_attn_probs: Literal[True],
) -> OutputAndLse: ...
@overload
def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: WindowSize = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ...,
) -> Tensor | OutputAndLse: ...
# fmt: on
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | OutputAndLse:
    """`flash_attn_func` with K and V stacked in kv [B, Sk, 2, Hkv, D]."""
    check_shape("kv", kv, B=None, Sk=None, KV=2, Hkv=None, D=None)
    k, v = kv.unbind(2)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


# fmt: off
@overload
def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: WindowSize = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
    deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: WindowSize = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
    deterministic: bool = ..., *, return_attn_probs: Literal[True],
) -> OutputAndLse: ...
@overload
def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: WindowSize = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
    deterministic: bool = ..., return_attn_probs: bool = ...,
) -> Tensor | OutputAndLse: ...
# fmt: on
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | OutputAndLse:
    """`flash_attn_func` with Q, K and V stacked in qkv [B, S, 3, H, D]."""
    check_shape("qkv", qkv, B=None, S=None, QKV=3, H=None, D=None)
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
