"""Thin modules over the ops."""

from collections.abc import Callable
from typing import Any, Self, overload

import torch
from torch import Tensor

from fusedops.activation.reference import GATES
from fusedops.gemm.formats import PackedWeight
from fusedops.gemm.ops import (
    STATE_KEYS,
    Int4Weight,
    QuantizedActivation,
    from_state,
    pack_int4,
    quantize_weight,
    w4a4_linear,
)
from fusedops.gemm.tensors import unwrap_weight, wrap_weight
from fusedops.moe.ops import fused_moe, route
from fusedops.norm.ops import add_rms_norm, rms_norm
from fusedops.runtime.checks import check_choice, check_range

__all__ = ["MoE", "RMSNorm", "W4A4Linear"]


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


class W4A4Linear(torch.nn.Module):
    """A linear layer with a frozen 4-bit weight.

    Gradients go straight through to its input, so an adapter such as LoRA trains on top of it.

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
        super().__init__()
        check_choice("act_bits", act_bits, (4, 8))
        self.in_features, self.out_features, self.act_bits = in_features, out_features, act_bits
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.bias = torch.nn.Parameter(zeros) if bias else None
        # Every row is alike, so one is quantized and repeated.
        row = unwrap_weight(quantize_weight(torch.zeros(1, in_features, device=device)))
        repeated = row._replace(
            codes=row.codes.repeat(out_features, 1),
            row_scales=row.row_scales.repeat(out_features),
            group_scales=row.group_scales.repeat(1, out_features),
        )
        self._hold(wrap_weight(Int4Weight, repeated))

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, *, act_bits: int = 4, **options: Any) -> Self:
        """Quantize a `torch.nn.Linear` with `quantize_weight`'s `options`, and copy its bias."""
        layer = cls(
            linear.in_features, linear.out_features, False, act_bits=act_bits, device="meta"
        )
        layer._hold(quantize_weight(linear.weight, **options))
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return layer

    @property
    def weight(self) -> Int4Weight:
        """The quantized weight, which shares this layer's buffers."""
        basis, smoothing = unwrap_weight(self._basis), self._smoothing
        packed = PackedWeight(
            format=basis.format,
            codes=self._codes,
            row_scales=self._row_scales.view(torch.float32),
            group_scales=self._group_scales.view(basis.group_scales.dtype),
            smoothing=None if smoothing is None else smoothing.view(torch.float32),
            in_features=basis.in_features,
            group_size=basis.group_size,
            rotation=basis.rotation,
        )
        return wrap_weight(Int4Weight, packed, like=self._basis)

    def forward(self, x: Tensor | QuantizedActivation) -> Tensor:
        return w4a4_linear(x, self.weight, self.bias, act_bits=self.act_bits)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, act_bits={self.act_bits}"

    _codes: Tensor
    _row_scales: Tensor
    _group_scales: Tensor
    _smoothing: Tensor | None

    def _hold(self, weight: Int4Weight) -> None:
        """Keep a weight in int32 buffers, which move with the module and which no cast rounds."""
        self._basis = weight.to("meta")
        for name in ("codes", "row_scales", "group_scales", "smoothing"):
            tensor = getattr(unwrap_weight(weight), name)
            bits = None if tensor is None else tensor.view(torch.int32)
            self.register_buffer(f"_{name}", bits, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def spare_bits(tensor: Tensor) -> Tensor:
            # Module.type converts integer buffers too.
            result = fn(tensor)
            is_spoilt = tensor.dtype == torch.int32 != result.dtype
            return tensor.to(result.device) if is_spoilt else result

        super()._apply(spare_bits, recurse)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update(
            {f"{prefix}weight.{key}": t for key, t in self.weight.state_dict().items()}
        )
        destination[f"{prefix}act_bits"] = torch.tensor(self.act_bits)
        super()._save_to_state_dict(destination, prefix, keep_vars)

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
        names = {key: f"{prefix}weight.{key}" for key in STATE_KEYS}
        ours = {key: state.pop(name) for key, name in names.items() if name in state}
        act_bits = int(state.pop(f"{prefix}act_bits", self.act_bits))
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        if not ours:
            missing.extend(names.values())
            return
        try:
            check_choice(f"{prefix}act_bits", act_bits, (4, 8))
            weight = pack_int4(from_state(ours, f"{prefix}weight."))
        except ValueError as error:
            errors.append(str(error))
            return
        if weight.shape != (self.out_features, self.in_features):
            errors.append(
                f"{prefix}weight has shape {list(weight.shape)}, expected {list(self.weight.shape)}"
            )
            return
        self._hold(weight if self._codes.is_meta else weight.to(self._codes.device))
        self.act_bits = act_bits
