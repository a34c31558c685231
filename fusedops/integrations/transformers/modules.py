"""Replaces the forward method of norms and MLPs, for which transformers has no registry.

A module is recognised by its bytecode and not by its name, since dozens of families copy Llama's,
and others change one line of it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from fusedops.activation.ops import swiglu
from fusedops.integrations.transformers.activations import activation_name
from fusedops.integrations.transformers.registration import register
from fusedops.norm.ops import rms_norm
from fusedops.runtime.checks import FLOATS


def has_code_of(module: nn.Module, original: type, *methods: str) -> bool:
    def fingerprint(cls: type, method: str) -> Any:
        code = getattr(getattr(cls, method, None), "__code__", None)
        return code and (code.co_code, code.co_names, code.co_consts)

    return all(fingerprint(type(module), each) == fingerprint(original, each) for each in methods)


def _plain_norm(self: Any, hidden_states: Tensor) -> Tensor:
    weight = self.weight if self.weight.dtype == hidden_states.dtype else self.weight.float()
    return rms_norm(hidden_states, weight, self.variance_epsilon)


def _llama_norm(self: Any, hidden_states: Tensor) -> Tensor:
    dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
    return _plain_norm(self, hidden_states).to(dtype)


def _gemma_norm(self: Any, x: Tensor) -> Tensor:
    return rms_norm(x, 1.0 + self.weight.float(), self.eps)


def _gated_mlp(self: Any, x: Tensor) -> Tensor:
    gate, up = self.gate_proj(x), self.up_proj(x)
    if (activation := activation_name(self.act_fn)) is None:
        raise NotImplementedError(f"fusedops has no activation {self.act_fn}")
    dtype = torch.promote_types(gate.dtype, up.dtype)  # an adapter may widen one of them
    return self.down_proj(swiglu(gate.to(dtype), up.to(dtype), activation=activation))


_FORWARDS = (
    (LlamaRMSNorm, ("forward",), _llama_norm),
    (GptOssRMSNorm, ("forward",), _plain_norm),
    (Gemma2RMSNorm, ("forward", "_norm"), _gemma_norm),
    (LlamaMLP, ("forward",), _gated_mlp),
)


def replace_forward(module: Any) -> str | None:
    """Give a module its fused forward, or return the reason why it has none.

    The module keeps its parameters, hooks and base class.
    """
    if any(type(module).forward is forward for *_, forward in _FORWARDS):
        return None
    known = (new for old, methods, new in _FORWARDS if has_code_of(module, old, *methods))
    if (forward := next(known, None)) is None:
        return f"{type(module).__name__} computes something that fusedops doesn't"
    if forward is _gated_mlp and activation_name(module.act_fn) is None:
        return f"fusedops has no activation {type(module.act_fn).__name__}"
    if forward is not _gated_mlp and (module.weight.ndim != 1 or module.weight.dtype not in FLOATS):
        return f"its weight is {module.weight.dtype} {list(module.weight.shape)}"
    # accelerate's hooks, which move tensors between devices, keep the method under this name.
    own = vars(module).get("_old_forward") or vars(module).get("forward")
    if own is not None and getattr(own, "__func__", None) is not type(module).forward:
        return "something else has replaced its forward"
    base: Any = type(module)
    module.__class__ = _subclass(base, forward)
    if own is not None:
        vars(module)["_old_forward" if "_old_forward" in vars(module) else "forward"] = (
            forward.__get__(module)
        )
    return None


@functools.cache
def _subclass(base: type, forward: Callable[..., Tensor]) -> type:
    """Subclass `base` under its own name, since FSDP and Trainer select modules by class name."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank_instance, (base, forward), self.__getstate__()

    return type(base.__name__, (base,), {"forward": forward, "__reduce_ex__": reduce})


def _blank_instance(base: type, forward: Callable[..., Tensor]) -> Any:
    register()  # a process that unpickles a patched model needs the names in its config
    return object.__new__(_subclass(base, forward))
