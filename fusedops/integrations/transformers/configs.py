"""Gives a model configs of its own, since transformers keeps the choice of attention in them."""

import copy
import gc
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


def unshare_configs(model: nn.Module) -> None:
    """Replace every config in a model by a copy, so that changing it reaches no other model."""
    copies: dict[int, Any] = {}  # so that modules that shared a config still do
    modules = {each: None for root in (model, *_models_around(model)) for each in root.modules()}
    for attributes in map(vars, modules):
        for name, value in attributes.items():
            if isinstance(value, PreTrainedConfig):
                attributes[name] = copy.deepcopy(value, copies)


def _models_around(model: nn.Module) -> list[nn.Module]:
    """Find the models that a bare decoder is a part of. They build its masks, from its config."""
    if any(isinstance(each, PreTrainedModel) and each.can_generate() for each in model.modules()):
        return []
    # A module has no link to its parent.
    others = (each for each in gc.get_objects() if PreTrainedModel in type(each).__mro__)
    return [each for each in others if "_modules" in vars(each) and model in each.modules()]
