"""Recognises layers other than attention that carry state from one token to the next.

They would carry it from one packed sequence into the next, whatever attention does.
"""

import dis
import inspect
import re

from torch import nn
from transformers import PreTrainedConfig

_LAYER_TYPES = ("linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding")
# Recurrences that have neither a convolution nor Mamba's decay parameter to show for it.
_CLASS_NAMES = re.compile(r"LightningAttention|N[Gg]ram|LSTMLayer|^Rwkv.*Attention")


def carries_state(module: nn.Module) -> bool:
    """Whether a module mixes tokens by a recurrence or by a convolution over time."""
    has_convolution = any(
        isinstance(child, nn.Conv1d) and child.kernel_size != (1,) for child in module.children()
    )
    is_state_space = any(name == "A_log" for name, _ in module.named_parameters(recurse=False))
    return has_convolution or is_state_space or bool(_CLASS_NAMES.search(type(module).__name__))


def ignores_padding(module: nn.Module) -> bool:
    """Whether a recurrent layer never reads the padding mask, so that padding enters its state."""
    instructions = dis.get_instructions(inspect.unwrap(type(module).forward))
    return not any("mask" in each.argrepr for each in instructions)


def has_recurrent_layer_types(config: PreTrainedConfig) -> bool:
    """Whether a config's `layer_types` names such a layer."""
    return any(kind in _LAYER_TYPES for kind in getattr(config, "layer_types", None) or ())
