"""Replaces the forward method of norms and MLPs, for which transformers has no registry.

A module is recognised by its bytecode and not by its name, since dozens of families copy Llama's,
and others change one line of it. Pickled models name the functions here, so those keep their names.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from fusedops.activation.ops import swiglu
from fusedops.integrations.transformers.activations import activation_name
from fusedops.integrations.transformers.registration import register
from fusedops.norm.ops import rms_norm
from fusedops.runtime.checks import FLOATS

Forward = Callable[..., Tensor]


def _weight_for(x: Tensor, weight: Tensor) -> Tensor:
    return weight if weight.dtype == x.dtype else weight.float()


def _plain_norm(self: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, _weight_for(hidden_states, self.weight), self.variance_epsilon)


def _llama_norm(self: Any, hidden_states: Tensor) -> Tensor:
    dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
    return _plain_norm(self, hidden_states).to(dtype)


def _gemma_norm(self: Any, x: Tensor) -> Tensor:
    return rms_norm(x, 1.0 + self.weight.float(), self.eps)


def _gemma4_norm(self: Any, hidden_states: Tensor) -> Tensor:
    weight = self.weight if self.with_scale else hidden_states.new_ones(hidden_states.shape[-1])
    return rms_norm(hidden_states, _weight_for(hidden_states, weight), self.eps)


def _gated_mlp(self: Any, x: Tensor) -> Tensor:
    gate, up = self.gate_proj(x), self.up_proj(x)
    dtype = torch.promote_types(gate.dtype, up.dtype)  # an adapter may widen one of them
    activation = _supported_activation(self.act_fn)
    return self.down_proj(swiglu(gate.to(dtype), up.to(dtype), activation=activation))


def _fused_gate_up_mlp(self: Any, hidden_states: Tensor) -> Tensor:
    activation = _supported_activation(self.activation_fn)
    return self.down_proj(swiglu(self.gate_up_proj(hidden_states), activation=activation))


def _supported_activation(activation: nn.Module) -> str:
    if (name := activation_name(activation)) is None:
        raise NotImplementedError(f"fusedops has no activation {activation}")
    return name


class _Replacement(NamedTuple):
    forward: Forward
    original: type  # a module qualifies if its `methods` have this class's bytecode
    methods: tuple[str, ...] = ("forward",)
    activation_attribute: str | None = None  # None for a norm


_REPLACEMENTS = (
    _Replacement(_llama_norm, LlamaRMSNorm),
    _Replacement(_plain_norm, GptOssRMSNorm),
    _Replacement(_gemma_norm, Gemma2RMSNorm, methods=("forward", "_norm")),
    _Replacement(_gemma4_norm, Gemma4RMSNorm, methods=("forward", "_norm")),
    _Replacement(_gated_mlp, LlamaMLP, activation_attribute="act_fn"),
    _Replacement(_fused_gate_up_mlp, Phi3MLP, activation_attribute="activation_fn"),
)


def replace_forward(module: Any) -> str | None:
    """Give a module its fused forward, or return the reason why it has none.

    The module keeps its parameters, hooks and base class.
    """
    if _is_fused(type(module).forward):
        return None
    replacement = next((each for each in _REPLACEMENTS if _has_code_of(module, each)), None)
    if replacement is None:
        return f"{type(module).__name__} computes something that fusedops doesn't"
    weight = getattr(module, "weight", None)
    if replacement.activation_attribute is not None:
        activation = getattr(module, replacement.activation_attribute)
        if activation_name(activation) is None:
            return f"fusedops has no activation {type(activation).__name__}"
    elif weight is not None and (weight.ndim != 1 or weight.dtype not in FLOATS):
        return f"its weight is {weight.dtype} {list(weight.shape)}"
    if has_foreign_forward(module):
        return "something else has replaced its forward"
    set_forward(module, replacement.forward)
    return None


def set_forward(module: nn.Module, forward: Forward) -> None:
    """Give a module a fused forward, through a subclass that `restore_forward` takes away."""
    base: Any = type(module)
    set_class(module, _subclass(base, forward))


def restore_forward(module: nn.Module) -> None:
    """Undo `replace_forward`, if it was applied."""
    if _is_fused(type(module).forward):
        set_class(module, _without_fused_forward(type(module)))


def mark_fused(forward: Any) -> None:
    """Let `restore_forward` undo a subclass that was made elsewhere, with this forward."""
    forward.fused_forward = forward  # not True, which `functools.wraps` would copy to a wrapper


def _is_fused(forward: object) -> bool:
    is_marked = getattr(forward, "fused_forward", False) is forward
    return is_marked or any(forward is replacement.forward for replacement in _REPLACEMENTS)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether a module holds a forward of its own, other than under accelerate's hooks."""
    return _instance_forward(module) is not None and not _has_bound_class_forward(module)


def _has_code_of(module: nn.Module, replacement: _Replacement) -> bool:
    def bytecode(cls: type, method: str) -> object:
        code = getattr(getattr(cls, method, None), "__code__", None)
        return code and (code.co_code, code.co_names, code.co_consts)

    return all(
        bytecode(type(module), method) == bytecode(replacement.original, method)
        for method in replacement.methods
    )


def _instance_forward(module: nn.Module) -> str | None:
    """Name the attribute under which a module holds a forward of its own, if it does."""
    # accelerate's hooks, which move tensors between devices, keep the method as `_old_forward`.
    return next((name for name in ("_old_forward", "forward") if name in vars(module)), None)


def _has_bound_class_forward(module: nn.Module) -> bool:
    forward = vars(module).get(_instance_forward(module) or "")
    return getattr(forward, "__func__", None) is type(module).forward


def set_class(module: nn.Module, cls: Any) -> None:
    """Change a module's class, and with it the forward that accelerate's hooks call."""
    attribute = _instance_forward(module)
    if attribute is not None and _has_bound_class_forward(module):
        vars(module)[attribute] = MethodType(cls.forward, module)
    module.__class__ = cls


@functools.cache
def _subclass(base: type, forward: Forward) -> type:
    """Subclass `base` under its own name, since FSDP and Trainer select modules by class name."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank_instance, (base, forward), self.__getstate__()

    return type(base.__name__, (base,), {"forward": forward, "__reduce_ex__": reduce})


def _without_fused_forward(cls: type) -> type:
    """Take `_subclass` out of a class's ancestry. FSDP2 and parametrizations subclass it again."""
    if _is_fused(vars(cls).get("forward")):
        return cls.__bases__[0]
    if not _is_fused(getattr(cls, "forward", None)):
        return cls
    return type(cls.__name__, tuple(map(_without_fused_forward, cls.__bases__)), dict(vars(cls)))


def _blank_instance(base: type, forward: Forward) -> Any:
    register()  # the config that is unpickled beside this names the implementation
    return object.__new__(_subclass(base, forward))
