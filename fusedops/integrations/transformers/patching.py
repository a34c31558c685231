"""Walks a model, and patches the modules that fusedops has an equivalent for."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fusedops.integrations.transformers import attention, experts, modules
from fusedops.integrations.transformers.registration import IMPLEMENTATION, register
from fusedops.integrations.transformers.report import PatchReport


def patch_model(model: nn.Module, wanted: Mapping[str, bool]) -> PatchReport:
    """Patch each kind of module that `wanted` enables."""
    children = model.modules() if isinstance(model, nn.Module) else ()
    owners = [module for module in children if isinstance(module, PreTrainedModel)]
    if not owners:
        raise TypeError(f"model is of type {type(model).__name__}, expected a transformers model")
    register()
    report = PatchReport()
    # Attention and experts are chosen by a config, so for all of its layers or for none.
    configured: dict[tuple[str, int], dict[str, Any]] = {}
    for name, module in model.named_modules():
        if (kind := _kind_of(module)) is None:
            continue
        if not wanted[kind]:
            report.left[name] = f"{kind}=False"
        elif kind in ("attention", "experts"):
            configured.setdefault((kind, id(getattr(module, "config", None))), {})[name] = module
        elif reason := modules.replace_forward(module):
            report.left[name] = reason
        else:
            report.replaced[name] = kind
    for (kind, _), layers in configured.items():
        if reason := _configure(kind, list(layers.values()), owners):
            report.left |= dict.fromkeys(layers, reason)
        else:
            report.replaced |= dict.fromkeys(layers, kind)
    return report


def _kind_of(module: nn.Module) -> str | None:
    name = type(module).__name__
    if name.endswith("Attention"):
        return "attention"
    if name.endswith("Experts") or hasattr(module, "is_concatenated"):
        return "experts"
    if name.endswith("Norm"):
        return "norms"
    return "mlp" if name.endswith("MLP") and not hasattr(module, "experts") else None


def _configure(kind: str, layers: list[Any], owners: list[Any]) -> str | None:
    config = getattr(layers[0], "config", None)
    why_unsupported = (attention if kind == "attention" else experts).why_unsupported
    if reason := next(filter(None, map(why_unsupported, layers)), None):
        return reason
    if kind == "attention" and any(hasattr(each, "create_masks_for_generate") for each in owners):
        return "the model makes masks of its own, such as for images"
    owner = next((each for each in owners if each.config is config), None)
    setting = "attn" if kind == "attention" else "experts"
    if owner is None or not getattr(owner, f"_can_set_{setting}_implementation")():
        return f"the model doesn't choose its {kind} through transformers' registry"
    # As transformers' own setter does, which would also reach a vision tower's config.
    setattr(config, f"_{setting}_implementation_internal", IMPLEMENTATION)
    return None
