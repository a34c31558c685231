"""Thin modules over the ops."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fusedops.gemm.ops import (
    STATE_KEYS,
    Int4Weight,
    QuantizedActivation,
    from_state,
    quantize_weight,
    w4a4_linear,
)
from fusedops.runtime.checks import check_choice

__all__ = ["W4A4Linear"]


class W4A4Linear(torch.nn.Module):
    """A linear layer with a frozen 4-bit weight. Gradients go straight through to its input, so
    an adapter such as LoRA trains on top of it.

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
        row = quantize_weight(torch.zeros(1, in_features, device=device))
        self._hold(
            dataclasses.replace(
                row,
                _codes=row._codes.repeat(out_features, 1),
                _row_scales=row._row_scales.repeat(out_features),
                _group_scales=row._group_scales.repeat(1, out_features),
            )
        )

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, *, act_bits: int = 4, **options: Any) -> Self:
        """`options` go to `quantize_weight`. The bias is copied."""
        layer = cls(
            linear.in_features, linear.out_features, False, act_bits=act_bits, device="meta"
        )
        layer._hold(quantize_weight(linear.weight, **options))
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return layer

    @property
    def weight(self) -> Int4Weight:
        smoothing = self._smoothing
        return dataclasses.replace(
            self._basis,
            _codes=self._codes,
            _row_scales=self._row_scales.view(torch.float32),
            _group_scales=self._group_scales.view(self._basis._group_scales.dtype),
            _smoothing=None if smoothing is None else smoothing.view(torch.float32),
        )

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
        """As int32 buffers, which follow the module between devices and which no cast rounds."""
        self._basis = weight.to("meta")
        for name in ("_codes", "_row_scales", "_group_scales", "_smoothing"):
            tensor = getattr(weight, name)
            bits = None if tensor is None else tensor.view(torch.int32)
            self.register_buffer(name, bits, persistent=False)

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
            weight = Int4Weight._from_parts(from_state(ours, f"{prefix}weight."))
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
