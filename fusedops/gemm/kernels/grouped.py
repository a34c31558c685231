"""The operands with which a grouped GEMM calls the dense GEMMs' main loops."""

from typing import Any, NamedTuple

from torch import Tensor

from fusedops.gemm import configs, float_configs
from fusedops.gemm.formats.base import FP4_MMA, INT8_MMA, WEIGHT_ONLY, PackedWeight
from fusedops.gemm.formats.int4 import FLOAT_SCALES, quant_params
from fusedops.gemm.kernels import float_gemm, int8_mainloop
from fusedops.gemm.kernels.quantize_floats import quantize_floats
from fusedops.gemm.kernels.quantize_integers import quantize_activation
from fusedops.runtime.launch import device_facts


class GroupedOperands(NamedTuple):
    x: Any
    w: Any
    loop: str
    config: Any  # a `GemmConfig` or a `FloatConfig`


def grouped_operands(x: Tensor, w: PackedWeight, act_bits: int, max_rows: int) -> GroupedOperands:
    """Quantize `x` for tiles of up to `max_rows` rows."""
    facts = device_facts(x)
    if act_bits != 16 and w.mainloop == INT8_MMA:
        packed = quantize_activation(x, quant_params(w, act_bits))
        return GroupedOperands(
            int8_mainloop.input_operand(packed), int8_mainloop.weight_operand(w), INT8_MMA,
            configs.unsplit_config(max_rows, w.format == FLOAT_SCALES, facts),
        )
    if act_bits == 16:
        loop, x_bits = WEIGHT_ONLY, 8 * x.itemsize
        inputs = float_gemm.weight_only_input(x, w)
    else:
        loop, x_bits = float_configs.quantized_loop(w, facts), act_bits
        # No test has run sm_100's FP4 instruction, and only the dense GEMM checks it on the card.
        if loop == FP4_MMA and facts.has_tensor_memory:
            loop = float_configs.PORTABLE
        packed = quantize_floats(x, w.format, w.group_size, w.input_scale)
        inputs = float_gemm.input_operand(packed)
    config = float_configs.unsplit_config(max_rows, w.columns, loop, x_bits, w.bits, facts)
    return GroupedOperands(inputs, float_gemm.weight_operand(w), loop, config)
