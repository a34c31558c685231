"""Rounds the layers of a float checkpoint as they are read, one at a time."""

import dis
import functools
import inspect
import re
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
from fusedops.integrations.transformers.dequantizing_experts import DequantizingExperts
from fusedops.integrations.transformers.experts import experts_activation, why_unsupported
from fusedops.integrations.transformers.quantized_experts import QuantizedExperts
from fusedops.integrations.transformers.quantized_layers import QuantizedConv1D
from fusedops.integrations.transformers.quantized_names import StoredNames
from fusedops.nn import QuantizedLinear
from fusedops.runtime.checks import check_choice


def check_format(format: str, act_bits: int) -> None:
    """Refuse a format, or bits that it lacks, before any weight is fetched."""
    sample = quantize_weight(torch.ones(1, 128, device="cpu"), format=format)
    check_choice(f"act_bits, for {format},", act_bits, supported_act_bits(sample))


class LayerRounder:
    """Makes the quantized module for each of a model's modules that can have one."""

    def __init__(self, model: Any, names: StoredNames, format: str, act_bits: int) -> None:
        self._model, self._names, self._format, self._act_bits = model, names, format, act_bits
        modules = dict(model.named_modules())
        self._keys = {name: self._weights_of(name, each) for name, each in modules.items()}
        wanted = {key for keys in self._keys.values() for key in keys}
        # transformers must not be left with a part of what it makes from one stored tensor.
        self._rounded = {key for key in wanted if wanted.issuperset(names.made_with(key))}

    def replacement(self, name: str, module: Any, device: torch.device) -> nn.Module | None:
        """Return the module on the CPU, or None to leave it. transformers loads its biases."""
        keys = self._keys[name]
        if not keys or not self._rounded.issuperset(keys):
            return None
        if isinstance(module, nn.Linear | Conv1D):
            weight, is_conv = self._names.read(keys[0]), isinstance(module, Conv1D)
            packed = self._round(name, weight.T if is_conv else weight, device)
            return (QuantizedConv1D if is_conv else QuantizedLinear)(packed, module.bias)
        if why_unsupported(module) or (activation := experts_activation(module)) is None:
            weights = {
                key.rpartition(".")[2]: self._round_experts(key, False, device) for key in keys
            }
            return DequantizingExperts(module, weights)
        gate_up, down = (
            self._round_experts(f"{name}.{each}", module.is_transposed, device)
            for each in ("gate_up_proj", "down_proj")
        )
        return QuantizedExperts(module, gate_up, down, activation)

    def _round(self, name: str, weight: Tensor, device: torch.device) -> QuantizedWeight:
        with blame(f"{self._model.name_or_path}: {name} can't be rounded"):
            packed = quantize_weight(weight.to(device).float(), format=self._format)
        return with_act_bits(packed.to("cpu"), self._act_bits)

    def _round_experts(
        self, name: str, is_transposed: bool, device: torch.device
    ) -> QuantizedWeight:
        weights = self._names.read(name)
        weights = weights.mT if is_transposed else weights
        return stack_weights([self._round(name, weight, device) for weight in weights])

    def _weights_of(self, name: str, module: Any) -> list[str]:
        """The names of the module's own weights that are to be rounded."""
        if isinstance(module, nn.Linear | Conv1D):
            return [f"{name}.weight"] if self._is_rounded_linear(name, module) else []
        if "Experts" not in type(module).__name__ and not hasattr(module, "is_concatenated"):
            return []
        own = dict(module.named_parameters(recurse=False))
        if own.keys() != module.state_dict().keys():  # its children have weights too
            return []
        return [f"{name}.{key}" for key, weight in own.items() if weight.ndim == 3]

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
