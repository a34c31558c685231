"""How a GEMM's programs quantize its few rows of activations between them.

A task is one chunk of one row. Programs draw tasks from a counter until none is left, and then wait
for all to be done. Only a running program holds a task, and it waits for nothing meanwhile, so the
launch ends however few programs are resident.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.formats.base import PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import empty_input, quant_params
from fusedops.gemm.kernels.int8_mainloop import Quantized
from fusedops.gemm.kernels.quantize_integers import quantize_activation
from fusedops.gemm.kernels.quantize_row import (
    Spec,
    first_features,
    magnitude_bits,
    quantizer_spec,
    rotate,
    store_codes,
)
from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.tiles import arrives_last

NUM_COUNTERS = 3  # of the tasks drawn, the tasks done, and the programs that have left
_CHUNK = tl.constexpr(2048)  # features

# What a GEMM passes to `quantize_together`: the floats, their smoothing, and the quantizer's spec.
ToQuantize = tuple[Any, Any, Any]
NOTHING_TO_QUANTIZE: ToQuantize = (None, None, None)


def int4_input(
    x: Tensor, w: PackedWeight, act_bits: int, is_fused: bool
) -> tuple[PackedInput, ToQuantize]:
    """x in an int4 weight's basis. If `is_fused`, it is left for the GEMM's programs to fill."""
    params = quant_params(w, act_bits)
    if not is_fused:
        return quantize_activation(x, params), NOTHING_TO_QUANTIZE
    to_quantize = as_matrix(x), w.smoothing, quantizer_spec(w.in_features, params)
    return empty_input(x, w.in_features, params), to_quantize


@triton.jit
def quantize_chunk(
    row: tl.tensor, smoothing: tl.tensor, out: Quantized, token: tl.tensor, chunk: tl.tensor,
    spec: Spec,
) -> None:
    """The row's scale needs all its chunks. Rotating the others again saves an exchange."""
    NUM_CHUNKS: tl.constexpr = (spec.PADDED + _CHUNK - 1) // _CHUNK
    offs_k = first_features(_CHUNK, spec)  # [groups, GROUP_SIZE]
    groups = tl.zeros(offs_k.shape, tl.float32)
    absmax_bits = tl.zeros((offs_k.shape[0],), tl.int32)
    # It ends on its own chunk, which then stays in registers.
    for step in tl.range(1, NUM_CHUNKS + 1, num_stages=3):
        features = (chunk + step) % NUM_CHUNKS * _CHUNK + offs_k
        values = tl.load(row + features, features < spec.FEATURES, other=0.0)
        groups = rotate(values, features, smoothing, spec)
        absmax_bits = tl.maximum(absmax_bits, tl.max(magnitude_bits(groups), axis=1))
    outputs = out.data, out.row_scales, out.group_scales
    store_codes(groups, tl.max(absmax_bits), outputs, token, chunk * _CHUNK, spec)


@triton.jit
def quantize_together(
    floats: tl.tuple, smoothing: tl.tensor, out: Quantized, M: tl.tensor, counters: tl.tensor,
    spec: Spec,
) -> None:
    """Return once `out` holds all M rows. Every program must later call `leave_quantizer`."""
    NUM_CHUNKS: tl.constexpr = (spec.PADDED + _CHUNK - 1) // _CHUNK
    pointer, row_stride = floats
    drawn, done, num_tasks = counters, counters + 1, M * NUM_CHUNKS
    task = tl.atomic_add(drawn, 1, sem="relaxed")
    while task < num_tasks:
        token = (task // NUM_CHUNKS).to(tl.int64)
        quantize_chunk(pointer + token * row_stride, smoothing, out, token, task % NUM_CHUNKS, spec)
        tl.debug_barrier()  # one thread releases the stores of all
        tl.atomic_add(done, 1, sem="release")
        task = tl.atomic_add(drawn, 1, sem="relaxed")
    while tl.atomic_add(done, 0, sem="acquire") < num_tasks:
        pass


@triton.jit
def leave_quantizer(counters: tl.tensor) -> None:
    """The last program to leave zeroes the counters, for the next launch."""
    if arrives_last(counters + 2, tl.num_programs(0) * tl.num_programs(1)):
        tl.store(counters + tl.arange(0, 2), 0)
