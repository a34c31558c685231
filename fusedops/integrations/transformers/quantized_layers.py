# mypy: disable-error-code="valid-type"
"""Finds each of a transformers model's layers in a quantized checkpoint, and reads it packed."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.names import SEPARATE_EXPERTS
from fusedops.checkpoints.schemes.base import SchemeReader
from fusedops.checkpoints.sharding import Span, whole
from fusedops.gemm.ops import QuantizedWeight, select_rows, with_act_bits
from fusedops.integrations.transformers.experts import experts_activation, why_unsupported
from fusedops.integrations.transformers.quantized_experts import QuantizedExperts
from fusedops.nn import QuantizedLinear

# Our folders fuse projections that transformers keeps apart, and split one that Phi-3 fuses.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "qk_proj": ("q_proj", "k_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class SplitLinear(nn.Linear):
    """One of the model's projections, whose rows the checkpoint quantizes in two ways."""

    def __init__(self, parts: list[QuantizedLinear]) -> None:
        nn.Module.__init__(self)
        self.parts, self.bias = nn.ModuleList(parts), None  # type: ignore[assignment]
        self.in_features = parts[0].in_features
        self.out_features = sum(part.out_features for part in parts)

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """The first part's, from which PEFT takes the device."""
        return self.parts[0].weight

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=-1)


class LayerReader:
    """Makes the quantized module for each of a model's modules that has one."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, reader: SchemeReader, act_bits: int | None
    ) -> None:
        self._model, self._checkpoint, self._reader = model, checkpoint, reader
        self._act_bits = act_bits
        # A model with no head has no "model." before its names.
        self._prefix = "" if model.base_model is not model else f"{model.base_model_prefix}."
        self._fused: tuple[str, QuantizedWeight] | None = None  # the last one read

    def replacement(self, name: str, module: nn.Module, device: torch.device) -> nn.Module | None:
        """Return the module on the CPU, set up to run on `device`, or None if it is in floats."""
        if isinstance(module, nn.Linear):
            return self._linear(name, module, device)
        return self._experts(name, module, device) if hasattr(module, "is_concatenated") else None

    def router_weight(self, name: str, module: Any) -> Tensor | None:
        """Return a quantized router's weight in floats, or None for any other module."""
        if not type(module).__name__.endswith("Router") or not hasattr(module, "weight"):
            return None
        layer, _, own = (self._prefix + name).rsplit(".", 2)
        for stored in filter(self._is_quantized, (f"{layer}.{b}.{own}" for b in SEPARATE_EXPERTS)):
            return self._read(stored, *module.weight.shape).dequantize().to(module.weight.dtype)
        return None

    def _is_quantized(self, stored: str) -> bool:
        return self._reader.is_quantized(self._checkpoint, stored)

    def _read(self, stored: str, rows: int, features: int) -> QuantizedWeight:
        weight = self._reader.read(self._checkpoint, {stored: [whole(rows)]}, whole(features))
        assert weight is not None
        return weight

    def _linear(self, name: str, module: nn.Linear, device: torch.device) -> nn.Module | None:
        def quantized(stored: str, rows: Span) -> QuantizedLinear:
            if self._fused is None or self._fused[0] != stored:
                self._fused = stored, self._read(stored, rows.size, module.in_features)
            weight, bias = self._fused[1], None
            if rows.length < rows.size:
                weight = select_rows(weight, torch.arange(rows.size)[rows.as_slice()])
            if module.bias is not None:
                bias = self._checkpoint.read(f"{stored}.bias", rows.size)[rows.as_slice()]
                bias = bias.to(module.bias.dtype)
            act_bits = self._reader.choose_act_bits(weight, device, self._act_bits)
            return QuantizedLinear(weight, bias, act_bits=act_bits)

        if self._is_quantized(self._prefix + name):
            return quantized(self._prefix + name, whole(module.out_features))
        parent_name, _, own = name.rpartition(".")
        parent, stem = self._model.get_submodule(parent_name), f"{self._prefix}{parent_name}."
        for fused, parts in _FUSED.items():
            if own in parts and self._is_quantized(stem + fused):
                sizes = [getattr(parent, part).out_features for part in parts]
                start = sum(sizes[: parts.index(own)])
                return quantized(stem + fused, Span(sum(sizes), start, module.out_features))
        if own == "qkv_proj" and self._is_quantized(f"{stem}qk_proj"):
            v_rows = parent.num_key_value_heads * parent.head_dim
            qk = quantized(f"{stem}qk_proj", whole(module.out_features - v_rows))
            return SplitLinear([qk, quantized(f"{stem}v_proj", whole(v_rows))])
        return None

    def _experts(self, name: str, module: Any, device: torch.device) -> nn.Module | None:
        layer = self._prefix + name.rsplit(".", 2)[0]
        count, hidden, inner = (
            module.down_proj.mT if module.is_transposed else module.down_proj
        ).shape
        checkpoint, reader = self._checkpoint, self._reader
        weights: list[QuantizedWeight | None] = []
        for block, (gate, up, down) in SEPARATE_EXPERTS.items():
            stem = f"{layer}.{block}.experts"
            if self._is_quantized(f"{stem}.gate_up_proj"):
                weights = [
                    reader.read_stacked(checkpoint, f"{stem}.{each}", count, [whole(n)], whole(k))
                    for each, n, k in (
                        ("gate_up_proj", 2 * inner, hidden),
                        ("down_proj", hidden, inner),
                    )
                ]
            elif self._is_quantized(f"{stem}.0.{gate}"):
                weights = [
                    reader.read(
                        checkpoint,
                        {f"{stem}.{e}.{each}": [whole(n)] for e in range(count) for each in names},
                        whole(k),
                        count,
                    )
                    for names, n, k in (((gate, up), inner, hidden), ((down,), hidden, inner))
                ]
        if not weights:
            return None
        if (activation := experts_activation(module)) is None:
            raise NotImplementedError(f"{name} is quantized, and {why_unsupported(module)}")
        gate_up_weight, down_weight = weights
        if gate_up_weight is None or down_weight is None:
            raise ValueError(
                f"{checkpoint.folder}: {name} has experts that are quantized differently"
            )
        gate_up_weight, down_weight = (
            with_act_bits(each, reader.choose_act_bits(each, device, self._act_bits))
            for each in (gate_up_weight, down_weight)
        )
        return QuantizedExperts(module, gate_up_weight, down_weight, activation)
