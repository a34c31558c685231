"""Maps transformers' activation modules to the names that `swiglu` and `fused_moe` take."""

from torch import nn

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def activation_name(activation: nn.Module | None) -> str | None:
    """Return fusedops' name for an activation module, or None if no kernel has it."""
    return _ACTIVATIONS.get(type(activation).__name__)
