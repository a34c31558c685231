"""The Hopper kernels' softmax and epilogue, on one warp group's 64 rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedops.attention.kernels.common.operands import Operands, Spec
from fusedops.attention.kernels.common.scores import LOG2_E, NEG_INF
from fusedops.attention.kernels.forward.online_softmax import Softmax, finish_softmax, rescale
from fusedops.attention.kernels.forward.sm90_tiles import GROUP_ROWS, TileRows
from fusedops.runtime.wgmma import scale_rows, store_accumulator


@gluon.jit
def thread_sums(p: gl.tensor) -> gl.tensor:
    """[64, 4]: the four threads that share a row each add up their own part, with no shuffle."""
    return gl.sum(gl.sum(p.reshape([GROUP_ROWS, p.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def softmax_of_block(
    row_max: gl.tensor, scores: gl.tensor, rows: TileRows, n_block: gl.tensor, scale: gl.tensor,
    spec: Spec, MASKED: gl.constexpr,
) -> gl.tuple:
    """The `Softmax` of one block, P, and the factor that rescales what came before it."""
    if MASKED:
        # Bits 1 and 2 of a column are the thread's own. With those moved to the other side, each
        # score takes one comparison with a constant.
        columns = gl.arange(0, spec.BLOCK_N, gl.SliceLayout(0, scores.type.layout))[None, :]
        offset = n_block * spec.BLOCK_N + (columns & 6)
        is_visible = (columns & ~6) < rows.end_key[:, None] - offset
        if spec.SLIDING_WINDOW:
            is_visible &= (columns & ~6) >= rows.first_key[:, None] - offset
        scores = gl.where(is_visible, scores, NEG_INF)
    row_max, p, alpha = rescale(row_max, scores, scale * LOG2_E, gl.float16, MASKED)
    return Softmax(thread_sums(p), row_max), p, alpha


@gluon.jit
def store_results(
    outputs: gl.tuple, acc: gl.tensor, softmax: Softmax, rows: TileRows, is_partial: gl.tensor,
    operands: Operands, spec: Spec,
) -> None:
    row_sum = gl.convert_layout(gl.sum(softmax.row_sum, 1), softmax.row_max.type.layout)
    sinks = None
    if operands.sinks is not None:
        sinks = rows.sinks.to(gl.float32, bitcast=True)
    out_scale, lse = finish_softmax(Softmax(row_sum, softmax.row_max), sinks, operands.scale, spec)
    acc, out_rows = scale_rows(acc, out_scale), rows.out_rows
    if len(outputs) > 2 and is_partial != 0:
        gl.store(outputs[3] + out_rows, lse, out_rows >= 0)
        store_accumulator(outputs[2], out_rows, acc, spec.HEAD_DIM)
    else:
        gl.store(outputs[1] + out_rows, lse, out_rows >= 0)
        store_accumulator(outputs[0], out_rows, acc, spec.HEAD_DIM)
