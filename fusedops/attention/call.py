"""One attention call's arguments, under their names. An op receives them flat, in this order."""

from typing import Any, NamedTuple

from torch import Tensor

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? alibi_slopes, Tensor? k_scale,"
    " Tensor? v_scale, Tensor cu_seqlens_q, Tensor key_lengths, Tensor? page_table,"
    " float? scale, float? softcap, int left, int right, bool batch_invariant"
)
NUM_TENSORS = 10


class AttentionCall(NamedTuple):
    q: Tensor
    k: Tensor  # [Tk, Hkv, D] if packed, and a cache if paged
    v: Tensor
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    cu_seqlens_q: Tensor
    key_lengths: Tensor  # cu_seqlens_k if packed, and seqlens_k if paged
    page_table: Tensor | None  # None if packed
    scale: float | None
    softcap: float | None
    left: int  # how far a query sees from its own position; -1 is without bound
    right: int
    batch_invariant: bool

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[2] ** -0.5 if self.scale is None else self.scale

    @property
    def batch(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1


def split_call(args: tuple[Any, ...]) -> tuple[AttentionCall, tuple[Any, ...]]:
    """For ops whose schemas go on after the call's."""
    size = len(AttentionCall._fields)
    return AttentionCall(*args[:size]), args[size:]
