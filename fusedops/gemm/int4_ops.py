"""The private ops behind the int4 format: its activation quantizers and its GEMMs."""

import torch
from torch import Tensor

from fusedops.gemm import reference
from fusedops.gemm.backward_ops import STRAIGHT_THROUGH, check_bias
from fusedops.gemm.configs import config_for, uses_s4
from fusedops.gemm.decode_configs import takes_packed, takes_tokens
from fusedops.gemm.formats.base import PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import QuantParams, empty_input, quant_params
from fusedops.gemm.sm90_configs import suits_persistent_gemm
from fusedops.norm.ops import check_norm
from fusedops.runtime.arguments import suits_tma
from fusedops.runtime.devices import DeviceFacts
from fusedops.runtime.launch import device_facts
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register


def _fake_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, params: QuantParams
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    new_residual = x.new_empty(0) if residual is None else residual.new_empty(x.shape)
    return *empty_input(x, x.shape[-1], params), new_residual


_QUANTIZER = Op(
    "_quantize_activation",
    reference.quantize_activation,
    [Implementation("fusedops.gemm.kernels.quantize_integers:quantize_activation")],
    fake=lambda x, params: empty_input(x, x.shape[-1], params),
)

quantize_activation = register(_QUANTIZER)

norm_quantize = register(
    Op(
        "_norm_quantize",
        reference.norm_quantize,
        [Implementation("fusedops.gemm.kernels.quantize_integers:norm_quantize")],
        fake=_fake_norm,
        check=lambda x, residual, weight, eps, params: check_norm(x, residual, weight, eps),
    )
)

swiglu_quantize = register(
    Op(
        "_swiglu_quantize",
        reference.swiglu_quantize,
        [Implementation("fusedops.gemm.kernels.quantize_integers:swiglu_quantize")],
        fake=lambda gate_up, params: empty_input(gate_up, gate_up.shape[-1] // 2, params),
    )
)


def _uses_s4(
    facts: DeviceFacts,
    x: PackedInput,
    w: PackedWeight,
    bias: Tensor | None,
    act_bits: int,
    *_: object,
) -> bool:
    return uses_s4(x.row_scales.numel(), w, act_bits, facts)


def _is_tuned_to_widen(facts: DeviceFacts, x: PackedInput, w: PackedWeight, *_: object) -> bool:
    return bool(config_for(x.row_scales.numel(), w, facts).widen)


def _suits_hopper(
    facts: DeviceFacts,
    x: PackedInput,
    w: PackedWeight,
    bias: Tensor | None,
    act_bits: int,
    dtype: torch.dtype,
    source: Tensor | None,
) -> bool:
    m = x.row_scales.numel()
    return suits_tma(x.values) and suits_persistent_gemm(m, w, act_bits, dtype, facts)


_GEMM = Op(
    "_int4_gemm",
    reference.int4_gemm,
    [
        Implementation(
            "fusedops.gemm.kernels.sm80_decode_trials:int4_gemm",
            takes_packed,
            is_interpretable=False,
        ),
        Implementation(
            "fusedops.gemm.kernels.sm90_gemm:int4_gemm", _suits_hopper, is_interpretable=False
        ),
        Implementation(
            "fusedops.gemm.kernels.sm80_s4_gemm:s4_gemm", _uses_s4, is_interpretable=False
        ),
        Implementation("fusedops.gemm.kernels.int8_widened_gemm:widened_gemm", _is_tuned_to_widen),
        Implementation("fusedops.gemm.kernels.int8_gemm:int4_gemm"),
    ],
    fake=lambda x, w, bias, act_bits, dtype, source: x.values.new_empty(
        *x.row_scales.shape, w.shape[0], dtype=dtype
    ),
    check=lambda x, w, bias, act_bits, dtype, source: check_bias(w, bias),
    flops=lambda x, w, bias, act_bits, dtype, source: 2 * x.values.numel() * w.shape[0],
    gradient=STRAIGHT_THROUGH,
)
int4_gemm = register(_GEMM)


def quantize_then_gemm(x: Tensor, w: PackedWeight, bias: Tensor | None, act_bits: int) -> Tensor:
    """Both ops' launches behind one call of the dispatcher, so that the host pays for only one."""
    facts, unquantized = device_facts(x), (x, quant_params(w, act_bits))
    packed = _QUANTIZER.launcher_for(facts, unquantized)(*unquantized)
    arguments = packed, w, bias, act_bits, x.dtype, None
    return _GEMM.launcher_for(facts, arguments)(*arguments)


int4_linear = register(
    Op(
        "_int4_linear",
        reference.int4_linear,
        [
            Implementation(
                "fusedops.gemm.kernels.sm80_decode_trials:int4_linear",
                takes_tokens,
                is_interpretable=False,
            ),
            Implementation("fusedops.gemm.int4_ops:quantize_then_gemm"),
        ],
        fake=lambda x, w, bias, act_bits: x.new_empty(*x.shape[:-1], w.shape[0]),
        check=lambda x, w, bias, act_bits: check_bias(w, bias),
        flops=lambda x, w, bias, act_bits: 2 * x.shape[:-1].numel() * w.columns * w.shape[0],
        gradient=STRAIGHT_THROUGH,
    )
)
