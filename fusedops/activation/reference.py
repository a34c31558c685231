"""Gated activations in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.runtime.precision import widen

GATES = ("silu", "gelu", "gelu_tanh", "gpt_oss")
GPT_OSS_LIMIT, GPT_OSS_SHARPNESS = 7.0, 1.702


def gated(gate: Tensor, up: Tensor, name: str) -> Tensor:
    if name == "gpt_oss":
        gate, up = gate.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
        return gate * torch.sigmoid(GPT_OSS_SHARPNESS * gate) * (up + 1)
    if name == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if name == "gelu_tanh" else "none") * up


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The gradients of the gate and of `up`."""
    if name == "gpt_oss":
        sharp = GPT_OSS_SHARPNESS * gate.clamp(max=GPT_OSS_LIMIT)
        factor = up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT) + 1
        grad_gate = torch.ops.aten.silu_backward(grad * factor, sharp) * (gate <= GPT_OSS_LIMIT)
        is_unclamped = up.abs() <= GPT_OSS_LIMIT
        return grad_gate, grad * F.silu(sharp) / GPT_OSS_SHARPNESS * is_unclamped
    if name == "silu":
        return torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)
    form = "tanh" if name == "gelu_tanh" else "none"
    grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=form)
    return grad_gate, grad * F.gelu(gate, approximate=form)


def gate_and_up(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    """The two operands, as views when they come in one tensor."""
    if up is not None:
        return gate, up
    width = gate.shape[-1] // 2
    return gate[..., :width], gate[..., width:]


def gated_activation(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    gate, up = gate_and_up(gate, up)
    return gated(widen(gate), widen(up), activation).to(gate.dtype).contiguous()


def gated_activation_backward(
    grad_y: Tensor, gate: Tensor, up: Tensor | None, activation: str
) -> Tensor:
    """Both gradients side by side, as [..., 2I], which saves the packed form a concatenation."""
    gate, up = gate_and_up(gate, up)
    grads = gated_backward(widen(grad_y), widen(gate), widen(up), activation)
    return torch.cat(grads, dim=-1).to(gate.dtype).contiguous()


def swiglu(gate: Tensor, up: Tensor | None) -> Tensor:
    return gated_activation(gate, up, "silu")


def swiglu_backward(grad_y: Tensor, gate: Tensor, up: Tensor | None) -> Tensor:
    return gated_activation_backward(grad_y, gate, up, "silu")
