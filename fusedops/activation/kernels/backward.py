"""SwiGLU's backward, which recomputes the activation instead of saving it."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.configs import activation_config
from fusedops.activation.kernels.gating import elementwise_tile, gated
from fusedops.activation.reference import gate_and_up
from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.tiles import load_rows


@triton.jit(do_not_specialize=["num_rows"])
def swiglu_backward_kernel(
    grad_y: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    grad_both: tl.tensor,
    num_rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = elementwise_tile(num_rows, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    grads = load_rows(grad_y, rows, columns, mask)  # [BLOCK_ROWS, BLOCK_COLUMNS]
    gates = load_rows(gate, rows, columns, mask)
    ups = load_rows(up, rows, columns, mask)
    _, d_gate, d_up = gated(gates, ups, ACTIVATION)
    grad_gate = grad_both + rows[:, None] * (2 * WIDTH) + columns[None, :]
    tl.store(grad_gate, grads * d_gate, mask)
    tl.store(grad_gate + WIDTH, grads * d_up, mask)


def swiglu_backward(
    grad_y: Tensor, gate: Tensor, up: Tensor | None, activation: str = "silu"
) -> Tensor:
    gate, up = gate_and_up(gate, up)
    num_rows, width = gate.shape[:-1].numel(), gate.shape[-1]
    grad_both = gate.new_empty(*gate.shape[:-1], 2 * width)
    config = activation_config(width, device_facts(gate))
    launch(
        swiglu_backward_kernel,
        config.grid(num_rows, width),
        as_matrix(grad_y),
        as_matrix(gate),
        as_matrix(up),
        grad_both,
        num_rows,
        ACTIVATION=activation,
        WIDTH=width,
        BLOCK_ROWS=config.block_rows,
        BLOCK_COLUMNS=config.block_columns,
    )
    return grad_both
