"""SwiGLU's forward."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.configs import activation_config
from fusedops.activation.kernels.gating import elementwise_tile, gated
from fusedops.activation.reference import gate_and_up
from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.tiles import load_rows, pdl_wait


@triton.jit(do_not_specialize=["num_rows"])
def swiglu_kernel(
    gate: tl.tuple,
    up: tl.tuple,
    y: tl.tensor,
    num_rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    rows, columns, mask = elementwise_tile(num_rows, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    gates = load_rows(gate, rows, columns, mask)  # [BLOCK_ROWS, BLOCK_COLUMNS]
    ups = load_rows(up, rows, columns, mask)
    tl.store(y + rows[:, None] * WIDTH + columns[None, :], gated(gates, ups, ACTIVATION)[0], mask)


def swiglu(gate: Tensor, up: Tensor | None, activation: str = "silu") -> Tensor:
    gate, up = gate_and_up(gate, up)
    y = gate.new_empty(gate.shape)
    num_rows, width = gate.shape[:-1].numel(), gate.shape[-1]
    config = activation_config(width, device_facts(gate))
    launch(
        swiglu_kernel,
        config.grid(num_rows, width),
        as_matrix(gate),
        as_matrix(up),
        y,
        num_rows,
        ACTIVATION=activation,
        WIDTH=width,
        BLOCK_ROWS=config.block_rows,
        BLOCK_COLUMNS=config.block_columns,
        **pdl_options(y, num_rows),
    )
    return y
