"""The MoE layer with low-rank adapters on its experts, which may be quantized."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedops.gemm.formats.base import PackedWeight
from fusedops.moe import reference
from fusedops.moe.call import (
    ActBits,
    ExpertLora,
    LoraGrads,
    MoeCall,
    MoeResult,
    SortedAssignments,
    empty_lora_grads,
    empty_result,
)
from fusedops.moe.layer_checks import (
    backward_flops,
    check_float_layer,
    check_layer_shapes,
    projection_flops,
)
from fusedops.runtime.checks import check_dtype, check_range, check_shape
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import register
from fusedops.runtime.sharding import always_whole

Factors = tuple[Tensor, Tensor]


def expert_lora(gate_up_lora: Factors | None, down_lora: Factors | None) -> ExpertLora:
    factors: list[Tensor | None] = []
    for name, pair in (("gate_up_lora", gate_up_lora), ("down_lora", down_lora)):
        if pair is None:
            factors += [None, None]
        elif isinstance(pair, tuple | list) and [isinstance(t, Tensor) for t in pair] == [True] * 2:
            factors += [autocast(factor) for factor in pair]
        else:
            raise TypeError(f"{name} is of type {type(pair).__name__}, expected tensors (A, B)")
    return ExpertLora(*factors)


def _check_lora(x: Tensor, w_gate_up: Any, w_down: Any, lora: ExpertLora) -> None:
    for name, w, a, b in (("gate_up_lora", w_gate_up, *lora[:2]), ("down_lora", w_down, *lora[2:])):
        if a is not None and b is not None:
            num_experts, n, k = w.shape
            check_shape(f"{name}'s A", a, E=num_experts, r=None, K=k)
            check_range(f"{name}'s rank", a.shape[1], 1)
            check_shape(f"{name}'s B", b, E=num_experts, N=n, r=a.shape[1])
            check_dtype(f"{name}'s A", a, (x.dtype,))
            check_dtype(f"{name}'s B", b, (x.dtype,))


def _check(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, lora: ExpertLora,
    for_backward: bool,
) -> None:  # fmt: skip
    check_float_layer(x, w_gate_up, w_down, call)
    _check_lora(x, w_gate_up, w_down, lora)


def _check_quantized(
    x: Tensor, w_gate_up: PackedWeight, w_down: PackedWeight, call: MoeCall, lora: ExpertLora,
    bits: ActBits, for_backward: bool,
) -> None:  # fmt: skip
    check_layer_shapes(x, w_gate_up, w_down, call)
    _check_lora(x, w_gate_up, w_down, lora)


def _fake(x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, *others: Any) -> MoeResult:
    return empty_result(x, w_gate_up, call, for_backward=others[-1])


def _lora_flops(call: MoeCall, lora: ExpertLora) -> int:
    return sum(2 * call.ids.numel() * each.shape[1:].numel() for each in lora if each is not None)


def _flops(
    x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, lora: ExpertLora, *others: Any
) -> int:
    return 3 * projection_flops(w_down, call) + _lora_flops(call, lora)


def _backward_flops(
    x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, lora: ExpertLora,
    pre_activation: Tensor, assignments: SortedAssignments, grad_y: Tensor, needed: Sequence[bool],
) -> int:  # fmt: skip
    return backward_flops(w_down, call, needed) + 2 * _lora_flops(call, lora)


def _save(result: MoeResult, *arguments: Any) -> tuple[Any, ...]:
    *inputs, for_backward = arguments
    return *inputs, result.pre_activation if for_backward else None, result.assignments


def _backward(*arguments: Any) -> Grads:
    *inputs, pre_activation, assignments, grad_y, needed = arguments
    is_quantized = isinstance(inputs[1], PackedWeight)
    if pre_activation is None:  # the call was exported for inference
        result = (fused_moe_quantized_lora if is_quantized else fused_moe_lora)(*inputs, True)
        pre_activation, assignments = result.pre_activation, result.assignments
    backward: Any = _quantized_backward if is_quantized else _float_backward
    flags = [name in needed for name in LoraGrads._fields]
    return backward(*inputs[:5], pre_activation, assignments, grad_y, flags)._asdict()


def _fake_backward(
    x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, lora: ExpertLora,
    pre_activation: Tensor, assignments: SortedAssignments, grad_y: Tensor, needed: Sequence[bool],
) -> LoraGrads:  # fmt: skip
    return empty_lora_grads(x, w_gate_up, w_down, call, lora, needed)


_GRADIENT = Gradient(_save, _backward, num_outputs=1)

fused_moe_lora: Any = register(
    Op(
        "_fused_moe_lora",
        reference.fused_moe_lora,
        [Implementation("fusedops.moe.kernels.layer:fused_moe_lora")],
        fake=_fake,
        check=_check,
        flops=_flops,
        gradient=_GRADIENT,
        sharding=always_whole,
    )
)

fused_moe_quantized_lora: Any = register(
    Op(
        "_fused_moe_quantized_lora",
        reference.fused_moe_quantized_lora,
        [Implementation("fusedops.moe.kernels.layer:fused_moe_quantized_lora")],
        fake=_fake,
        check=_check_quantized,
        flops=_flops,
        gradient=_GRADIENT,
    )
)

_float_backward = register(
    Op(
        "_fused_moe_lora_backward",
        reference.fused_moe_lora_backward,
        [Implementation("fusedops.moe.kernels.layer:fused_moe_lora_backward")],
        fake=_fake_backward,
        flops=_backward_flops,
        is_backward=True,
        sharding=always_whole,
    )
)

_quantized_backward = register(
    Op(
        "_fused_moe_quantized_lora_backward",
        reference.fused_moe_quantized_lora_backward,
        [Implementation("fusedops.moe.kernels.layer:fused_moe_quantized_lora_backward")],
        fake=_fake_backward,
        flops=_backward_flops,
        is_backward=True,
    )
)
