"""Thin modules over the ops."""

from typing import Any, Self, overload

import torch
from torch import Tensor

from fusedops.activation.reference import GATES
from fusedops.gemm.formats.packing import MAX_FEATURES
from fusedops.gemm.ops import (
    STATE_KEYS,
    FrozenWeight,
    QuantizedActivation,
    QuantizedWeight,
    from_state,
    pack_int4,
    quantize_weight,
    quantized_linear,
    select_rows,
    supported_act_bits,
)
from fusedops.moe.configs import MAX_EXPERTS
from fusedops.moe.ops import fused_moe, route
from fusedops.norm.ops import add_rms_norm, rms_norm
from fusedops.runtime.checks import check_choice, check_range, check_shape

__all__ = ["MoE", "QuantizedLinear", "RMSNorm", "W4A4Linear"]


class RMSNorm(torch.nn.Module):
    """`rms_norm`, or `add_rms_norm` if given a residual. Its state is `torch.nn.RMSNorm`'s."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    @overload
    def forward(self, x: Tensor, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        weight = self.weight if self.weight.dtype == x.dtype else self.weight.float()
        if residual is None:
            return rms_norm(x, weight, self.eps)
        return add_rms_norm(x, residual, weight, self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class MoE(torch.nn.Module):
    """A router and its experts: `route`, then `fused_moe`, which explain the options."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str = "silu",
        scoring: str = "softmax",
        renormalize: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, GATES)
        check_choice("scoring", scoring, ("softmax", "sigmoid"))
        check_range("num_experts", num_experts, 1, MAX_EXPERTS)
        check_range("top_k", top_k, 1, num_experts)
        self.top_k, self.activation = top_k, activation
        self.scoring, self.renormalize = scoring, renormalize
        self.gate = torch.nn.Linear(hidden_size, num_experts, False, device, dtype)
        shapes = (2 * intermediate_size, hidden_size), (hidden_size, intermediate_size)
        self.gate_up_proj, self.down_proj = (
            torch.nn.Parameter(self.gate.weight.new_empty(num_experts, *shape)) for shape in shapes
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert's matrices start as `torch.nn.Linear`'s do."""
        for weight in (self.gate_up_proj, self.down_proj):
            bound = weight.shape[-1] ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)

    def forward(
        self, x: Tensor, *, return_router_logits: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """[..., H] to [..., H]. The router's logits, [..., E], are for a balancing loss."""
        logits = self.gate(x)
        routing = route(
            logits.reshape(-1, logits.shape[-1]), self.top_k,
            scoring=self.scoring, renormalize=self.renormalize,
        )  # fmt: skip
        rows = x.reshape(-1, x.shape[-1])
        y = fused_moe(rows, self.gate_up_proj, self.down_proj, *routing, activation=self.activation)
        return (y.view(x.shape), logits) if return_router_logits else y.view(x.shape)

    def extra_repr(self) -> str:
        return f"gate_up_proj={list(self.gate_up_proj.shape)}, top_k={self.top_k}"


class QuantizedLinear(torch.nn.Linear):
    """A linear layer with a frozen quantized weight of any format.

    Gradients go straight through to its input and its bias. It is a `torch.nn.Linear`, so PEFT
    puts LoRA on it. `load_state_dict` takes any format of the same shape.

    Args:
        weight: [N, K], from `quantize_weight` or `load_quantized_weight`. It is copied.
        bias: [N]. It is copied too.
        act_bits: as for `quantized_linear`.
    """

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None = None, *, act_bits: int | None = None
    ) -> None:
        torch.nn.Module.__init__(self)  # Linear's own would allocate a float weight
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(f"weight is a {type(weight).__name__}, expected a QuantizedWeight")
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}, expected [N, K]")
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", None)
        if bias is not None:
            check_shape("bias", bias, N=self.out_features)
            trains = bias.requires_grad or not isinstance(bias, torch.nn.Parameter)
            self.bias = torch.nn.Parameter(bias.detach().clone(), trains)
        self.packed_weight = FrozenWeight(weight, weight.act_bits if act_bits is None else act_bits)

    @property
    def weight(self) -> QuantizedWeight:  # type: ignore[override]
        """The quantized weight, with this layer's `act_bits`. It shares the layer's memory."""
        return self.packed_weight.view()

    @property
    def act_bits(self) -> int:
        """The bits of the activations. Set it to 16 to leave them unquantized."""
        return self.packed_weight.act_bits

    @act_bits.setter
    def act_bits(self, bits: int) -> None:
        check_choice("act_bits", bits, supported_act_bits(self.weight))
        self.packed_weight.act_bits = bits

    def forward(self, x: Tensor | QuantizedActivation) -> Tensor:
        return quantized_linear(x, self.weight, self.bias)

    def reset_parameters(self) -> None:
        """Zero the bias. The weight is frozen, and comes only from `load_state_dict`."""
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, act_bits={self.act_bits}"

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        # Version 1 has an `Int4Weight`'s own state dict under "weight.", and act_bits beside it.
        names = {key: f"{prefix}weight.{key}" for key in STATE_KEYS}
        if old := {key: state.pop(name) for key, name in names.items() if name in state}:
            act_bits = int(state.pop(f"{prefix}act_bits", self.act_bits))
            try:
                converted = FrozenWeight(pack_int4(from_state(old, f"{prefix}weight.")), act_bits)
            except ValueError as error:
                errors.append(str(error))
            else:
                state.update(converted.state_dict(prefix=f"{prefix}packed_weight."))
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)


class W4A4Linear(QuantizedLinear):
    """A `QuantizedLinear` that is made like a `torch.nn.Linear`, with an int4 weight.

    A new layer's weight is zero: fill it with `load_state_dict`, which also brings the stored
    grouping, rotation and smoothing. Or start from `from_linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        act_bits: int = 4,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_range("in_features", in_features, 1, MAX_FEATURES)
        # Every row is alike, so one is quantized and repeated.
        row = quantize_weight(torch.zeros(1, in_features, device=device))
        weight = select_rows(row, torch.zeros(out_features, dtype=torch.long, device=device))
        zeros = torch.zeros(out_features, device=device, dtype=dtype) if bias else None
        super().__init__(weight, zeros, act_bits=act_bits)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, *, act_bits: int | None = None, **options: Any
    ) -> Self:
        """Quantize a `torch.nn.Linear` with `quantize_weight`'s `options`, and copy its bias."""
        layer = cls(linear.in_features, linear.out_features, False, device="meta")
        weight = quantize_weight(linear.weight, **options)
        layer.packed_weight.hold(weight, weight.act_bits if act_bits is None else act_bits)
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return layer
