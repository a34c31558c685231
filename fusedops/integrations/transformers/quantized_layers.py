# mypy: disable-error-code="valid-type"
"""Finds each of a transformers model's layers in a quantized checkpoint, and reads it packed."""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.names import SEPARATE_EXPERTS
from fusedops.checkpoints.schemes.base import SchemeReader
from fusedops.checkpoints.sharding import Span, whole
from fusedops.gemm.ops import QuantizedWeight, select_rows, with_act_bits
from fusedops.integrations.transformers.experts import experts_activation, why_unsupported
from fusedops.integrations.transformers.quantized_experts import QuantizedExperts
from fusedops.integrations.transformers.quantized_names import StoredNames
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


class QuantizedConv1D(QuantizedLinear):
    """Takes the place of GPT-2's `Conv1D`, a linear layer whose float weight is [K, N]."""


def loading_class(module: Any) -> type:
    """A packed module's class while transformers loads, since some models initialise children."""
    names = ("weight",) if isinstance(module, QuantizedLinear) else module.packed_names
    weights: dict[str, Any] = {
        name: torch.empty(getattr(module, name).shape, device="meta") for name in names
    }
    for weight in weights.values():
        weight._is_hf_initialized = True
    return type(type(module).__name__, (type(module),), weights)


class LayerReader:
    """Makes the quantized module for each of a model's modules that has one."""

    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        names: StoredNames,
        reader: SchemeReader,
        act_bits: int | None,
    ) -> None:
        self._model, self._checkpoint, self._reader = model, checkpoint, reader
        self._stored, self._act_bits = names.stored, act_bits
        self._fused: tuple[str, QuantizedWeight] | None = None  # the last one read
        self.float_experts: set[str] = set()  # the parameters that checked tensors will fill

    def replacement(self, name: str, module: nn.Module, device: torch.device) -> nn.Module | None:
        """Return the module on the CPU, set up to run on `device`, or None if it is in floats."""
        if isinstance(module, nn.Linear | Conv1D):
            return self._linear(name, module, device)
        return self._experts(name, module, device) if hasattr(module, "is_concatenated") else None

    def router_weight(self, name: str, module: Any) -> Tensor | None:
        """Return a quantized router's weight in floats, or None for any other module."""
        is_router = type(module).__name__.endswith("Router") and hasattr(module, "weight")
        if not is_router or not self._is_quantized(name):
            return None
        return self._read(name, *module.weight.shape).dequantize().to(module.weight.dtype)

    def _is_quantized(self, name: str) -> bool:
        return self._reader.is_quantized(self._checkpoint, self._stored(name))

    def _read(self, name: str, rows: int, features: int) -> QuantizedWeight:
        stored = self._stored(name)
        return self._reader.read_one(self._checkpoint, stored, [whole(rows)], whole(features))

    def _linear(self, name: str, module: Any, device: torch.device) -> nn.Module | None:
        is_conv, reader = isinstance(module, Conv1D), self._reader
        out_features, in_features = (module.weight.T if is_conv else module.weight).shape
        is_head = module is self._model.get_output_embeddings()
        choose_act_bits = reader.choose_head_act_bits if is_head else reader.choose_act_bits

        def quantized(source: str, rows: Span) -> QuantizedLinear:
            if self._fused is None or self._fused[0] != source:
                self._fused = source, self._read(source, rows.size, in_features)
            weight, bias = self._fused[1], None
            if rows.length < rows.size:
                weight = select_rows(weight, torch.arange(rows.size)[rows.as_slice()])
            if module.bias is not None:
                bias = self._checkpoint.read(f"{self._stored(source)}.bias", rows.size)
                bias = bias[rows.as_slice()].to(module.bias.dtype)
            act_bits = choose_act_bits(weight, device, self._act_bits)
            return (QuantizedConv1D if is_conv else QuantizedLinear)(
                weight, bias, act_bits=act_bits
            )

        if self._is_quantized(name):
            return quantized(name, whole(out_features))
        stem, _, own = name.rpartition(".")
        parent = self._model.get_submodule(stem)
        for fused, parts in _FUSED.items():
            if own in parts and self._is_quantized(f"{stem}.{fused}"):
                sizes = [getattr(parent, part).out_features for part in parts]
                start = sum(sizes[: parts.index(own)])
                return quantized(f"{stem}.{fused}", Span(sum(sizes), start, out_features))
        if own == "qkv_proj" and self._is_quantized(f"{stem}.qk_proj"):
            v_rows = parent.num_key_value_heads * parent.head_dim
            qk = quantized(f"{stem}.qk_proj", whole(out_features - v_rows))
            return SplitLinear([qk, quantized(f"{stem}.v_proj", whole(v_rows))])
        return None

    def _experts(self, name: str, module: Any, device: torch.device) -> nn.Module | None:
        if not module.has_gate:
            return None
        down = module.down_proj.mT if module.is_transposed else module.down_proj
        count, hidden, inner = down.shape
        weights = [
            self._projection(name, "gate_up_proj", count, inner, hidden),
            self._projection(name, "down_proj", count, hidden, inner),
        ]
        if not (quantized := [each for each in weights if each is not None]):
            return None
        if len(quantized) == 1:
            raise ValueError(
                f"{self._checkpoint.folder}: only one of the two projections of "
                f"{self._stored(name)} is quantized, which is not supported"
            )
        if (activation := experts_activation(module)) is None:
            raise NotImplementedError(f"{name} is quantized, and {why_unsupported(module)}")
        gate_up_weight, down_weight = (
            with_act_bits(each, self._reader.choose_act_bits(each, device, self._act_bits))
            for each in quantized
        )
        return QuantizedExperts(module, gate_up_weight, down_weight, activation)

    def _projection(
        self, experts: str, own: str, count: int, n: int, k: int
    ) -> QuantizedWeight | None:
        """Read gate and up, or down, of all experts. `n` counts the rows of one of the three."""
        checkpoint, reader, is_down = self._checkpoint, self._reader, own == "down_proj"
        if self._is_quantized(stacked := f"{experts}.{own}"):
            rows = [whole(n if is_down else 2 * n)]
            return reader.read_stacked(checkpoint, self._stored(stacked), count, rows, whole(k))
        for gate, up, down in SEPARATE_EXPERTS.values():
            parts = product(range(count), [down] if is_down else [gate, up])
            modules = {self._stored(f"{experts}.{e}.{part}"): [whole(n)] for e, part in parts}
            if any(map(checkpoint.has_module, modules)):
                if (weight := reader.read_experts(checkpoint, modules, whole(k), count)) is None:
                    # transformers would stack whichever experts there are, in any number.
                    for stored in modules:
                        checkpoint.read(f"{stored}.weight", n, k)
                    self.float_experts.add(stacked)
                return weight
        return None
