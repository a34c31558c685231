"""Gives PEFT's DoRA layers the factored norm and the fused composition, and packed weights."""

import functools
from typing import Any

import torch
from peft.tuners.lora import dora as peft_dora
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fusedops.dora.ops import dora_compose, dora_norm
from fusedops.integrations.transformers.quantized_layers import QuantizedConv1D, SplitLinear
from fusedops.nn import QuantizedLinear, W4A4Linear
from fusedops.runtime.checks import FLOATS

_FLOAT_LAYERS = (nn.Linear, Conv1D)
_PACKED_LAYERS = (QuantizedLinear, QuantizedConv1D, W4A4Linear, SplitLinear)


class FusedDoraVariant(DoraLinearVariant):
    """PEFT's DoRA with another forward. Pickled models name this class."""

    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **kwargs: Any) -> Any:
        lora_a, lora_b = module.lora_A[active_adapter], module.lora_B[active_adapter]
        dora, base = module.lora_magnitude_vector[active_adapter], module.get_base_layer()
        if not _has_whole_weights(module, active_adapter, x):
            return DoraLinearVariant.forward(module, active_adapter, x, result, **kwargs)
        scaling, dropout = module.scaling[active_adapter], module.lora_dropout[active_adapter]
        dropped_base = None
        if module.training and not isinstance(dropout, nn.Identity):
            x = dropout(x)
            dtype = result.dtype if isinstance(base, _PACKED_LAYERS) else base.weight.dtype
            dropped_base = base.forward(x.to(dtype)).to(result.dtype)
        # The scaling goes on the narrower tensor, unless B has a bias that it must reach too.
        lora = lora_b(lora_a(x) * scaling) if lora_b.bias is None else lora_b(lora_a(x)) * scaling
        norm = _norm(dora, base, lora_a.weight, lora_b.weight, scaling, adapter_name=active_adapter)
        return dora_compose(
            result, lora if lora.dtype == result.dtype else lora.float(), dora.weight, norm,
            bias=_bias_of(base), dropped_base=dropped_base,
        )  # fmt: skip


def fuse(layer: Any) -> str | None:
    """Switch a layer's DoRA adapters to the fused ops, or return the reason why they can't be."""
    base = layer.get_base_layer()
    if type(base) not in _PACKED_LAYERS and not _is_plain_float_layer(base):
        return f"fusedops has no DoRA for {type(base).__name__} with this weight"
    variants = {name: layer.lora_variant.get(name) for name in layer.lora_magnitude_vector}
    if any(type(each) not in (DoraLinearVariant, FusedDoraVariant) for each in variants.values()):
        return "something else has replaced its DoRA"
    layer.lora_variant.update({name: FusedDoraVariant() for name in variants})
    return None


def restore(layer: Any) -> None:
    for name, variant in layer.lora_variant.items():
        if isinstance(variant, FusedDoraVariant):
            layer.lora_variant[name] = DoraLinearVariant()


@functools.cache
def register() -> None:
    """Let PEFT's own DoRA read a packed weight, which it does first to set the magnitudes."""
    dequantize = peft_dora.dequantize_module_weight

    def dequantize_module_weight(module: nn.Module) -> Any:
        if not isinstance(module, _PACKED_LAYERS):
            return dequantize(module)
        return torch.cat([part.weight.dequantize() for part in _parts_of(module)])

    peft_dora.dequantize_module_weight = dequantize_module_weight


@peft_dora.cache_decorator("factored-norm")
def _norm(
    dora: Any, base: Any, lora_a: Tensor, lora_b: Tensor, scaling: float, *, adapter_name: str
) -> Tensor:
    with torch.no_grad():
        weights = [
            part.weight.T if dora.fan_in_fan_out else part.weight for part in _parts_of(base)
        ]
        rows = lora_b.split([weight.shape[0] for weight in weights])
        norms = [dora_norm(w, lora_a, b, scaling) for w, b in zip(weights, rows, strict=True)]
        return norms[0] if len(norms) == 1 else torch.cat(norms)


def _parts_of(base: Any) -> list[Any]:
    return list(base.parts) if isinstance(base, SplitLinear) else [base]


def _bias_of(base: Any) -> Tensor | None:
    biases = [part.bias for part in _parts_of(base)]
    return biases[0] if len(biases) == 1 or biases[0] is None else torch.cat(biases)


def _is_plain_float_layer(base: Any) -> bool:
    # Other libraries' quantized layers are subclasses with a forward or a weight of their own.
    is_plain = any(type(base).forward is each.forward for each in _FLOAT_LAYERS)
    is_packed = getattr(type(getattr(base, "weight", None)), "__module__", "").startswith("torchao")
    return is_plain and not is_packed and base.weight.dtype in FLOATS


def _has_whole_weights(module: Any, adapter: str, x: Tensor) -> bool:
    """False if some weight is sharded or offloaded until its own module is called."""
    base, n, k = module.get_base_layer(), module.out_features, module.in_features
    sizes = [
        (module.lora_A[adapter].weight, module.r[adapter] * k),
        (module.lora_B[adapter].weight, module.r[adapter] * n),
        (module.lora_magnitude_vector[adapter].weight, n),
    ]
    if not isinstance(base, _PACKED_LAYERS):
        sizes.append((base.weight, n * k))
    return all(
        type(weight).__name__ != "DTensor" and weight.device == x.device and weight.numel() == size
        for weight, size in sizes
    )
