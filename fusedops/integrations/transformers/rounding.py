"""Rounds the layers of a float checkpoint as they are read, one at a time."""

import dis
import functools
import inspect
import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fusedops.checkpoints.errors import blame
from fusedops.gemm.ops import (
    QuantizedWeight,
    quantize_weight,
    stack_weights,
    supported_act_bits,
    with_act_bits,
)
from fusedops.integrations.transformers.experts import experts_activation, why_unsupported
from fusedops.integrations.transformers.quantized_experts import QuantizedExperts
from fusedops.integrations.transformers.quantized_layers import QuantizedConv1D
from fusedops.integrations.transformers.quantized_names import StoredNames
from fusedops.integrations.transformers.report import abbreviate
from fusedops.nn import QuantizedLinear
from fusedops.runtime.checks import check_choice

_PROJECTIONS = ("gate_up_proj", "down_proj")


def check_format(format: str, act_bits: int) -> None:
    """Refuse a format, or bits that it lacks, before any weight is fetched."""
    sample = quantize_weight(torch.ones(1, 128, device="cpu"), format=format)
    check_choice(f"act_bits, for {format},", act_bits, supported_act_bits(sample))


class LayerRounder:
    """Makes the quantized module for each of a model's modules that can have one."""

    def __init__(self, model: Any, names: StoredNames, format: str, act_bits: int) -> None:
        self._model, self._names, self._format, self._act_bits = model, names, format, act_bits
        modules = dict(model.named_modules())
        wanted = {key for name, each in modules.items() for key in self._weights_of(name, each)}
        # transformers must not be left with a part of what it makes from one stored tensor.
        self._rounded = {key for key in wanted if wanted.issuperset(names.made_with(key))}
        left = [
            name
            for name, each in modules.items()
            if name.endswith("experts")
            and any(weight.ndim > 2 for weight in each.parameters(recurse=False))
            and f"{name}.down_proj" not in self._rounded
        ]
        if left:
            reason = why_unsupported(modules[left[0]])
            warnings.warn(f"{abbreviate(left)} stay in floats: {reason}", stacklevel=2)

    def replacement(self, name: str, module: Any, device: torch.device) -> nn.Module | None:
        """Return the module on the CPU, or None to leave it. transformers loads its biases."""
        if f"{name}.weight" in self._rounded:
            weight, is_conv = self._names.read(f"{name}.weight"), isinstance(module, Conv1D)
            packed = self._round(name, weight.T if is_conv else weight, device)
            return (QuantizedConv1D if is_conv else QuantizedLinear)(packed, module.bias)
        if not all(f"{name}.{each}" in self._rounded for each in _PROJECTIONS):
            return None
        gate_up, down = (
            self._round_experts(f"{name}.{each}", module, device) for each in _PROJECTIONS
        )
        activation = experts_activation(module)
        assert activation is not None
        return QuantizedExperts(module, gate_up, down, activation)

    def _round(self, name: str, weight: Tensor, device: torch.device) -> QuantizedWeight:
        with blame(f"{self._model.name_or_path}: {name} can't be rounded"):
            packed = quantize_weight(weight.to(device).float(), format=self._format)
        return with_act_bits(packed.to("cpu"), self._act_bits)

    def _round_experts(self, name: str, module: Any, device: torch.device) -> QuantizedWeight:
        weights = self._names.read(name)
        weights = weights.mT if module.is_transposed else weights
        return stack_weights([self._round(name, weight, device) for weight in weights])

    def _weights_of(self, name: str, module: Any) -> list[str]:
        if hasattr(module, "is_concatenated"):
            return [] if why_unsupported(module) else [f"{name}.{each}" for each in _PROJECTIONS]
        return [f"{name}.weight"] if self._is_rounded_linear(name, module) else []

    def _is_rounded_linear(self, name: str, module: Any) -> bool:
        model, kind = self._model, type(module)
        is_plain = kind.forward in (nn.Linear.forward, Conv1D.forward)
        if not (is_plain or kind.__name__ == "FalconLinear") or not module.weight.numel():
            return False
        *path, own = name.split(".")
        ancestors = [model.get_submodule(".".join(path[:end])) for end in range(len(path) + 1)]
        # No later layer averages out a head's error, and a router's changes which experts run.
        is_head = model.base_model not in ancestors or module is model.get_output_embeddings()
        is_router = type(ancestors[-1]).__name__.endswith(("Router", "Gate", "Gating")) or (
            own.endswith(("gate", "router")) and hasattr(ancestors[-1], "experts")
        )
        is_tied = any(f"{name}.weight" in pair for pair in model.all_tied_weights_keys.items())
        needs_fp32 = any(re.search(each, name) for each in model._get_dtype_plan(torch.float16))
        is_read = any(own in _children_whose_weight_is_read(each.__class__) for each in ancestors)
        return not (is_head or is_router or is_tied or needs_fp32 or is_read)


@functools.cache
def _children_whose_weight_is_read(kind: type) -> set[str]:
    """The layers whose floats this class's code uses without calling them, as Mamba's does."""
    found = set()
    for method_name, method in (item for base in kind.__mro__ for item in vars(base).items()):
        code = getattr(inspect.unwrap(getattr(method, "fget", method)), "__code__", None)
        if code is None or "weight" not in code.co_names or "init" in method_name:
            continue
        steps = dis.get_instructions(code)
        names = [
            step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps
        ]
        for child, attribute, use in zip(names, names[1:], names[2:], strict=False):
            if child and attribute == "weight" and use not in ("device", "shape"):
                found.add(child)
    return found
