"""SwiGLU in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.runtime.precision import widen


def gate_and_up(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    """The two operands, as views when they come in one tensor."""
    if up is not None:
        return gate, up
    width = gate.shape[-1] // 2
    return gate[..., :width], gate[..., width:]


def swiglu(gate: Tensor, up: Tensor | None) -> Tensor:
    gate, up = gate_and_up(gate, up)
    return (F.silu(widen(gate)) * up).to(gate.dtype).contiguous()


def swiglu_backward(grad_y: Tensor, gate: Tensor, up: Tensor | None) -> Tensor:
    dtype = gate.dtype
    gate, up = map(widen, gate_and_up(gate, up))
    sigmoid = torch.sigmoid(gate)
    grad_gate = grad_y * up * sigmoid * (1 + gate * (1 - sigmoid))
    return torch.cat([grad_gate, grad_y * F.silu(gate)], dim=-1).to(dtype).contiguous()
