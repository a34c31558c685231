"""Turns the state dict of a PEFT model into that of the plain model which computes the same.

A state dict doesn't say what an adapter's scaling is, which adapters are active, or whether they
are merged already. Its tensors share their memory with the model's, so its layers are found by
that, and asked.
"""

import gc
import re
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints.deferred import Deferred, Source, deferred_if_sharded, whole
from fusedops.gemm.ops import weight_from_state

_PREFIX = "base_model.model."
_ADAPTER_KEY = re.compile(r"\.(lora_(A|B|embedding_[AB]|magnitude_vector))(\.|$)")
_COPY_KEY = re.compile(r"\.(modules_to_save\.[^.]+|original_module)(?=\.)")
_PACKED_KEY = re.compile(r"(.*)\.packed_(weight|gate_up|down)\.(codes|layout)")
_FLOAT_NAMES = {"weight": "weight", "gate_up": "gate_up_proj", "down": "down_proj"}

# PEFT's layers that have been met, since finding them walks all of the process's objects.
_known_layers: weakref.WeakSet[Any] = weakref.WeakSet()


def plain_state(pairs: list[tuple[str, Tensor]]) -> list[tuple[str, Source]]:
    """Rename the weights, and merge their adapters in. Any other model's pairs pass through."""
    owners, own = _Owners(), []
    adapted: dict[Any, str] = {}  # each adapter layer, and the name of the module that it wraps
    for name, tensor in pairs:
        if found := _ADAPTER_KEY.search(name):
            adapted[owners.of(name, tensor)] = _plain_name(name[: found.start()])
        elif not (found := _COPY_KEY.search(name)):
            own.append((_plain_name(name), tensor))
        elif found[1] == _copy_in_use(owners.of(name, tensor)):
            own.append((_plain_name(_COPY_KEY.sub("", name)), tensor))
    sources = list(_unpacked(own))
    bases, merged = dict(sources), {}
    for layer, module in adapted.items():
        adapters = _unmerged_adapters(layer, module)
        merges = {getattr(layer, "parameter_name", "weight"): _merged_weight}
        if any(layer.lora_bias.get(adapter) for adapter in layer.lora_A):
            merges["bias"] = _merged_bias
        for parameter, merge in merges.items():
            if (base := bases.get(name := f"{module}.{parameter}")) is None:
                base = _from_base_layer(layer, module, name)
            compute = partial(merge, layer, adapters, base)
            merged[name] = Deferred(base.shape, compute, getattr(base, "is_packed", False))
    updated = [(name, merged.get(name, source)) for name, source in sources]
    return updated + [(name, source) for name, source in merged.items() if name not in bases]


def _plain_name(name: str) -> str:
    return name.removeprefix(_PREFIX).replace(".base_layer", "")


class _Owners:
    """Finds the PEFT layer that a tensor belongs to, by the tensor's memory."""

    def __init__(self) -> None:
        self._layers: dict[tuple[Any, int], Any] = {}

    def of(self, name: str, tensor: Tensor) -> Any:
        memory = _memory_of(tensor)
        if memory not in self._layers:
            self._index()
        if memory not in self._layers and (peft := sys.modules.get("peft")):
            kinds = peft.tuners.lora.LoraLayer, peft.utils.ModulesToSaveWrapper
            _known_layers.update(each for each in gc.get_objects() if issubclass(type(each), kinds))
            self._index()
        if memory not in self._layers:
            raise ValueError(
                f"{name} shares its memory with no PEFT model's tensor, so its adapter's settings "
                "are unknown: give the tensors of the model's state_dict() without copying them, "
                "or call merge_adapter() and leave the adapters' tensors out"
            )
        return self._layers[memory]

    def _index(self) -> None:
        for layer in _known_layers:
            for name, parameter in layer.named_parameters():
                if not name.startswith("base_layer."):
                    self._layers[_memory_of(parameter)] = layer


def _memory_of(tensor: Any) -> tuple[Any, int]:
    with torch.no_grad():
        local = tensor.to_local() if type(tensor).__name__ == "DTensor" else tensor
    return local.untyped_storage(), local.storage_offset()


def _copy_in_use(wrapper: Any) -> str:
    """Which of a module in `modules_to_save` and its trained copies the model runs."""
    active = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    is_original = wrapper.disable_adapters or not active
    return "original_module" if is_original else f"modules_to_save.{active[0]}"


def _unpacked(pairs: list[tuple[str, Tensor]]) -> Iterator[tuple[str, Source]]:
    """A packed layer's codes and layout stand for its dequantized weight."""
    tensors = dict(pairs)
    for name, tensor in pairs:
        if not (found := _PACKED_KEY.fullmatch(name)):
            yield name, deferred_if_sharded(tensor)
            continue
        keys = [f"{name.rpartition('.')[0]}.{key}" for key in ("codes", "layout")]
        if not all(key in tensors for key in keys):
            raise ValueError(f"{keys[0]} and {keys[1]} must come in one call")
        if found[3] == "codes":
            layout = tensors[keys[1]]
            shape = weight_from_state(
                torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), layout
            ).shape
            compute = partial(_dequantized, tensor, layout)
            yield f"{found[1]}.{_FLOAT_NAMES[found[2]]}", Deferred(shape, compute, is_packed=True)


def _dequantized(codes: Tensor, layout: Tensor) -> Tensor:
    return weight_from_state(whole(codes), layout).dequantize()


def _from_base_layer(layer: Any, module: str, name: str) -> Source:
    """For a call that brings an adapter without the weight under it."""
    state = layer.get_base_layer().state_dict(prefix=f"{module}.")
    if (source := dict(_unpacked(list(state.items()))).get(name)) is None:
        raise ValueError(f"{module}'s adapter changes {name}, which the model doesn't have")
    return source


def _unmerged_adapters(layer: Any, module: str) -> list[str]:
    """The adapters that the layer's forward would add to its base layer's result, in order."""
    if layer.merged and layer.disable_adapters:
        raise ValueError(f"{module}'s adapters are disabled but merged: call unmerge_adapter()")
    if layer.merged or layer.disable_adapters:
        return []
    adapters = [name for name in layer.active_adapters if name in layer.r]
    for name in adapters:
        variant = layer.lora_variant.get(name)
        is_dora = name in layer.lora_magnitude_vector and name in layer.lora_A
        if variant is not None and not is_dora:
            raise ValueError(
                f"{module} has a {type(variant).__name__}, and only LoRA and a linear layer's DoRA "
                "can be merged here: call merge_adapter() first"
            )
    return adapters


def _merged_weight(layer: Any, adapters: list[str], source: Source) -> Tensor:
    base = whole(source)
    if not adapters or not base.is_floating_point():  # the caller refuses the dtype
        return base
    weight = base = base.float()
    with torch.autocast(base.device.type, enabled=False):
        for name in adapters:
            delta = layer.scaling[name] * _product(layer, name, base.device)
            is_transposed = name in layer.lora_embedding_A or (
                base.ndim == 3 and getattr(layer.get_base_layer(), "is_transposed", False)
            )
            delta = delta.mT if is_transposed else delta
            if delta.shape[-2:] != base.shape[-2:]:
                raise ValueError(f"a weight of shape {list(base.shape)} doesn't fit its adapter")
            weight = weight + delta
            if name in layer.lora_magnitude_vector:
                # As in PEFT's forward, the norm leaves out the earlier adapters.
                magnitude = whole(layer.lora_magnitude_vector[name].weight).to(base)
                norm = (base + delta).norm(dim=-1)
                weight *= torch.where(norm == 0, 1, magnitude / norm)[:, None]
    return weight


def _product(layer: Any, name: str, device: torch.device) -> Tensor:
    """B A, as [N, K] or for experts [E, N, K]."""
    if name in layer.lora_embedding_A:
        factors = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
    else:
        factors = layer.lora_A[name].weight, layer.lora_B[name].weight
    a, b = (whole(factor).to(device, torch.float32) for factor in factors)
    if (count := getattr(layer, "num_experts", 1)) == 1:
        return b @ a
    return b.unflatten(1, (-1, count)).permute(2, 0, 1) @ a.unflatten(0, (count, -1))


def _merged_bias(layer: Any, adapters: list[str], source: Source) -> Tensor:
    bias = whole(source).float()
    for name in adapters:
        if layer.lora_bias[name]:
            bias = bias + layer.scaling[name] * whole(layer.lora_B[name].bias).to(bias)
    return bias
