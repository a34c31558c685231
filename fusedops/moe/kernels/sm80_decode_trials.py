"""Runs sm80_decode.py's layer where it has beaten decode.py's in a first-use trial."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.gemm.decode_configs import (
    AnyWeight,
    DecodeConfig,
    bytes_of,
    choose_block_m,
    decode_config_for,
)
from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.kernels.sm80_decode_trials import NOISE_BYTES, describe_format, weight_noise
from fusedops.gemm.noise import normal_like
from fusedops.moe.call import ActBits, MoeCall, MoeResult
from fusedops.moe.kernels import layer, sm80_decode
from fusedops.runtime.agreement import TOLERANCE
from fusedops.runtime.launch import device_facts
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div, clamp
from fusedops.runtime.trials import Trial


class ShapeClass(NamedTuple):
    block_m: int
    is_one_token: bool  # at which the launch that lists the tiles weighs most
    top_k: int
    sizes: tuple[int, ...]  # E, H and I
    formats: tuple[str, ...]
    act_bits: tuple[int, ...]
    dtype: torch.dtype
    biases: tuple[bool, ...]
    activation: str
    interleaved: bool
    pdl: int
    configs: tuple[DecodeConfig, ...]


def fused_moe(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, for_backward: bool
) -> MoeResult:
    return _run(_FLOAT_TRIAL, x, w_gate_up, w_down, call, ActBits(16, 16))


def fused_moe_quantized(
    x: Tensor, w_gate_up: PackedWeight, w_down: PackedWeight, call: MoeCall, bits: ActBits,
    for_backward: bool,
) -> MoeResult:
    return _run(_QUANTIZED_TRIAL, x, w_gate_up, w_down, call, bits)


def _run(
    trial: Trial[ShapeClass], x: Tensor, w_gate_up: AnyWeight, w_down: AnyWeight, call: MoeCall,
    bits: ActBits,
) -> MoeResult:
    (num_tokens, top_k), weights, facts = call.ids.shape, (w_gate_up, w_down), device_facts(x)
    # Room for twice an expert's share of the rows, or for every token.
    block_m = choose_block_m(min(2 * ceil_div(num_tokens * top_k, w_down.shape[0]), num_tokens))
    shape = ShapeClass(
        block_m, num_tokens == 1, top_k, tuple(w_down.shape), tuple(map(describe_format, weights)),
        tuple(bits), x.dtype, (call.gate_up_bias is not None, call.down_bias is not None),
        call.activation, call.interleaved, pdl_options(x, num_tokens)["USE_PDL"],
        tuple(decode_config_for(block_m, w, facts) for w in weights),
    )
    return trial.run(x, shape, x, w_gate_up, w_down, call, bits, block_m)


def _noise(
    generator: torch.Generator, x: Tensor, w_gate_up: AnyWeight, w_down: AnyWeight, call: MoeCall,
    bits: ActBits, block_m: int,
) -> tuple[Any, ...]:
    """Past the memory limit it has fewer experts, and only the tokens that half fill their tiles.

    With more, each expert would take several tiles, and be read several times as no real one is.
    """
    (num_tokens, top_k), total = call.ids.shape, bytes_of(w_gate_up) + bytes_of(w_down)
    count = clamp(NOISE_BYTES * w_down.shape[0] // total, 1, w_down.shape[0])
    if count < w_down.shape[0]:
        num_tokens = clamp(count * block_m // (2 * top_k), 1, num_tokens)
    scores = normal_like(generator, x, num_tokens, max(count, top_k), dtype=torch.float32)
    biases = (
        None if bias is None else normal_like(generator, bias, count, bias.shape[1])
        for bias in (call.gate_up_bias, call.down_bias)
    )
    call = MoeCall(
        normal_like(generator, call.weights, num_tokens, top_k), next(biases), next(biases),
        (scores.argsort()[:, :top_k] % count).to(call.ids.dtype), call.activation, call.interleaved,
    )
    weights = (weight_noise(generator, w, count, w.shape[1]) for w in (w_gate_up, w_down))
    return normal_like(generator, x, num_tokens, x.shape[1]), *weights, call, bits, block_m


def _portable(
    x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, bits: ActBits, block_m: int
) -> MoeResult:
    if isinstance(w_down, Tensor):
        return layer.fused_moe(x, w_gate_up, w_down, call, False)
    return layer.fused_moe_quantized(x, w_gate_up, w_down, call, bits, False)


_FLOAT_TRIAL = Trial[ShapeClass](
    "experts' decode GEMMs", "moe", sm80_decode.fused_moe, _portable, _noise, is_timed_cold=True
)
_QUANTIZED_TRIAL = Trial[ShapeClass](
    "4-bit experts' decode GEMMs", "moe", sm80_decode.fused_moe, _portable, _noise,
    # The last bit of an activation can tip one of its codes, whatever the dtype.
    tolerance=lambda dtype: TOLERANCE, is_timed_cold=True,
)
