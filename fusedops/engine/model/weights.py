"""The interface through which a block loads its weights, whatever the checkpoint's format."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from fusedops.checkpoints.sharding import Modules, Shard, Span
from fusedops.engine.model.linear import ExpertLinear, Linear
from fusedops.engine.model.rope import RopeSpec, RopeTable
from fusedops.engine.parallel.group import TpGroup


class WeightLoader(Protocol):
    """Reads this rank's slice of named weights, and puts it on the device in the model's dtype."""

    shard: Shard
    tp_group: TpGroup | None

    def has(self, name: str) -> bool:
        """Whether the checkpoint has a tensor or a module of this name."""

    def tensor(self, name: str, *dims: Span, dtype: torch.dtype | None = None) -> Tensor:
        """Load a float tensor, given the span of each dimension."""

    def skip(self, *modules: str) -> None:
        """Note that these modules' tensors are left unread on purpose."""

    def float_weight(
        self, module: str, n: Span, k: Span, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Load a small weight as floats, dequantizing it if the checkpoint has it quantized."""

    def vocabulary_table(self, name: str, vocab_size: int, hidden_size: int) -> Tensor:
        """Load this rank's rows of the embedding or the LM head."""

    def lm_head(self, source: str | Tensor, vocab_size: int, hidden_size: int) -> Linear:
        """Load this rank's rows of the LM head, from a weight's name or the tied embedding."""

    def linear(self, prefix: str, layouts: Sequence[Modules], k: Span, has_bias: bool) -> Linear:
        """Load projections as one linear layer, from the first layout that the checkpoint has."""

    def stacked_experts(
        self,
        name: str,
        experts: Span,
        n: Sequence[Span],
        k: Span,
        has_bias: bool,
        is_transposed: bool,
    ) -> ExpertLinear:
        """Load these experts' projection from one tensor: [E, N, K], or transposed [E, K, N]."""

    def separate_experts(self, modules: Modules, num_experts: int, k: Span) -> ExpertLinear:
        """Load a projection of all experts from a module for each, given in the experts' order."""

    def cache_scales(self, attention: str, heads: Span) -> tuple[Tensor, Tensor] | None:
        """Load these KV heads' scales for K and V, if the cache is fp8 and they were calibrated."""

    def rope_table(self, spec: RopeSpec) -> RopeTable:
        """Return the cos and sin tables, which layers with equal specs share."""
