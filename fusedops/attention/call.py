"""One attention call's arguments, under their names.

An op receives them flat, in this order, which is also the schema's.
"""

from typing import NamedTuple

from torch import Tensor

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor page_table, Tensor seqlens_k,"
    " Tensor? k_scale, Tensor? v_scale, Tensor? sinks, Tensor? alibi_slopes, float? scale,"
    " float? softcap, int left, int right, bool batch_invariant"
)


class AttentionCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    page_table: Tensor
    seqlens_k: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    scale: float | None
    softcap: float | None
    left: int  # how far a query sees from its own position; -1 is without bound
    right: int
    batch_invariant: bool

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[2] ** -0.5 if self.scale is None else self.scale
