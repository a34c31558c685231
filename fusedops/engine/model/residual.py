"""The residual stream, whose additions and AllReduces are fused into the next norm."""

from torch import Tensor

from fusedops.engine.model.batch import Batch
from fusedops.engine.model.linear import Activation, Linear, float_norm
from fusedops.engine.model.norm import RmsNorm
from fusedops.engine.parallel.group import TpGroup


class ResidualStream:
    """One micro-batch's hidden states.

    A block's output is only held by `push`. The next `read` sums it over the ranks, applies any
    post-norm and adds it to the residual, so that one kernel can do all that with the pre-norm.
    """

    def __init__(
        self, batch: Batch, embeddings: Tensor, tp_group: TpGroup | None, has_post_norms: bool
    ) -> None:
        self.batch, self._tp_group, self._has_post_norms = batch, tp_group, has_post_norms
        self._residual: Tensor | None = None
        self.push(embeddings, None)

    @property
    def residual(self) -> Tensor | None:
        """The hidden states as of the last `read`."""
        return self._residual

    def output_buffer(self) -> Tensor | None:
        """Where a block should write its output, to save the AllReduce a copy."""
        return self._tp_group.partial_sum_buffer(len(self._output)) if self._tp_group else None

    def push(self, output: Tensor, post_norm: RmsNorm | None) -> None:
        """Hand over a block's output, which across ranks is a partial sum."""
        self._output, self._post_norm = output, post_norm
        if self._tp_group:
            self._tp_group.record_partial_sum()

    def read(self, pre_norm: RmsNorm | None, consumer: Linear | None) -> Activation:
        """Add the last output to the residual, and return the input for `consumer`, or floats."""
        x, residual = self._output, self._residual
        normed: Activation
        if self._tp_group and pre_norm and not self._has_post_norms:
            normed, self._residual = self._tp_group.all_reduce_rms_norm(
                x, residual, pre_norm.weight, pre_norm.spec.eps
            )
            return normed
        x = self._reduce_and_post_norm(x)
        if pre_norm is None:
            self._residual = x if residual is None else x + residual
            return self._residual
        norm = consumer.input_from_norm if consumer else float_norm
        normed, self._residual = norm(x, residual, pre_norm.weight, pre_norm.spec.eps)
        return normed

    def _reduce_and_post_norm(self, x: Tensor) -> Tensor:
        tp_group, norm = self._tp_group, self._post_norm
        if tp_group is None:
            return norm(x) if norm else x
        if norm is None:
            return tp_group.all_reduce(x)
        return tp_group.all_reduce_rms_norm(x, None, norm.weight, norm.spec.eps)[0]
