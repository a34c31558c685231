"""`patch`'s share of PEFT. It imports PEFT only for a model that has PEFT's layers."""

from typing import Any

from torch import nn


def dora_layers(model: nn.Module) -> dict[str, Any]:
    """The model's layers that have a DoRA adapter, by name."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return {name: each for name, each in modules if getattr(each, "lora_magnitude_vector", None)}


def patch_dora(model: nn.Module, is_wanted: bool) -> tuple[dict[str, str], dict[str, str]]:
    """Fuse the DoRA layers. Return the report's entries for those replaced and for those left."""
    if not (layers := dora_layers(model)):
        return {}, {}
    from fusedops.integrations.transformers.peft.dora import fuse

    reasons = {name: fuse(each) if is_wanted else "dora=False" for name, each in layers.items()}
    left = {name: reason for name, reason in reasons.items() if reason}
    return {name: "dora" for name in layers if name not in left}, left


def unpatch_dora(model: nn.Module) -> None:
    if layers := dora_layers(model):
        from fusedops.integrations.transformers.peft.dora import restore

        for layer in layers.values():
            restore(layer)
