"""The grouped GEMM of rows that are already sorted by expert."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.kernels.lora import Expansion, add_expansion
from fusedops.moe.kernels.mainloop import Tile, gemm_tile, input_descriptor, weight_descriptor
from fusedops.moe.kernels.operands import Operands, Spec
from fusedops.moe.kernels.outputs import output_target, store_tile, zero_tail
from fusedops.moe.kernels.schedule import Place, find_tile, load_schedule
from fusedops.runtime.arguments import strided, strided_or_none
from fusedops.runtime.launch import gemm_options, launch


@triton.jit
def grouped_gemm_tile(
    place: Place, x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, y: tl.tensor, spec: Spec,
    lora: tl.tuple | None = None,
) -> None:
    expert, first_row, end_row, first = place
    rows, columns = first_row + tl.arange(0, spec.BLOCK_M), first + tl.arange(0, spec.BLOCK_N)
    tile = Tile(expert, first_row, rows, rows < end_row, first, columns, columns < spec.N)
    acc = gemm_tile(x, w, bias, tile, spec, X_BY_TMA=spec.TMA)  # [BLOCK_M, BLOCK_N]
    if lora is not None:
        acc = add_expansion(acc, lora, tile, spec)
    store_tile(y, acc, place, first, spec, spec.N, spec.N)


@triton.jit(do_not_specialize=["num_rows"])
def grouped_gemm_kernel(
    x: tl.tuple, w: tl.tuple, bias: tl.tuple | None, lora: tl.tuple | None, offsets: tl.tuple,
    y: tl.tensor, num_rows: tl.tensor, spec: Spec, ZERO_TAIL: tl.constexpr,
) -> None:
    schedule, pid = load_schedule(offsets, num_rows, spec), tl.program_id(0)
    if ZERO_TAIL:
        zero_tail(y, tl.max(schedule.ends), num_rows, spec)
    inputs = input_descriptor(x, num_rows, spec) if spec.TMA else x
    weights = weight_descriptor(w, spec, 1) if spec.TMA else w
    target = output_target(y, num_rows, spec, spec.N, spec.N)
    if spec.PERSISTENT:
        # Flattened with the K loop, so that the next tile's loads run during this one's epilogue.
        for index in tl.range(pid, schedule.num_tiles, tl.num_programs(0), flatten=True):
            place = find_tile(schedule, index, spec)
            grouped_gemm_tile(place, inputs, weights, bias, target, spec, lora)
    elif pid < schedule.num_tiles:
        grouped_gemm_tile(find_tile(schedule, pid, spec), inputs, weights, bias, target, spec, lora)


def launch_grouped_gemm(
    operands: Operands, bias: Tensor | None, offsets: Tensor, x: Tensor, zeroes_tail: bool = False,
    lora: Expansion | None = None,
) -> Tensor:
    """Run the GEMM. Without `zeroes_tail`, the rows past the last offset are left unset."""
    y = x.new_empty(len(x), operands.spec.N.value)
    launch(
        grouped_gemm_kernel,
        operands.grid(len(x)),
        operands.x, operands.w, strided_or_none(bias), lora, strided(offsets), y, len(x),
        operands.spec, ZERO_TAIL=zeroes_tail, **gemm_options(operands.config),
    )
    return y
