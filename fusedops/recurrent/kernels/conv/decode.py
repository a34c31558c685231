"""One token of the causal convolution, which shifts its state in place."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.recurrent.call import ConvCall, StatePool
from fusedops.recurrent.kernels.activations import activate
from fusedops.recurrent.kernels.conv.window import convolve, load_filter, load_state, state_pointers
from fusedops.recurrent.kernels.sequences import load_state_index
from fusedops.runtime.arguments import as_matrix, strided, strided_or_none
from fusedops.runtime.launch import launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import pdl_wait

# One 128-bit load of 16-bit values for each thread of two warps.
_BLOCK_CHANNELS = 512


@triton.jit(do_not_specialize=["num_states"])
def causal_conv_decode_kernel(
    x: tl.tuple, weight: tl.tuple, bias: tl.tuple | None, states: tl.tuple,
    state_indices: tl.tuple, y: tl.tensor, num_states: tl.tensor,
    ACTIVATION: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    mask = channels < CHANNELS
    index, is_live = load_state_index(state_indices, token, num_states)
    taps, offset = load_filter(weight, bias, channels, mask, WIDTH)  # each [BLOCK_CHANNELS]
    pointer, row_stride = x
    newest = tl.load(pointer + token * row_stride + channels, mask, other=0.0).to(tl.float32)
    window = load_state(states, index, channels, mask & is_live, WIDTH) + (newest,)

    out, _ = activate(convolve(window, taps, offset, 0, WIDTH), ACTIVATION, y.dtype.element_ty)
    tl.store(y + token * CHANNELS + channels, tl.where(is_live, out, 0.0), mask)
    tl.debug_barrier()  # the thread that overwrites a value may not be the one that read it
    for column in tl.static_range(WIDTH - 1):
        pointers = state_pointers(states, index, channels, column)
        tl.store(pointers, window[column + 1], mask & is_live)


def causal_conv1d_decode(call: ConvCall, pool: StatePool) -> Tensor:
    x, (channels, width) = call.x, call.weight.shape
    y = x.new_empty(x.shape)
    launch(
        causal_conv_decode_kernel, (len(x), ceil_div(channels, _BLOCK_CHANNELS)),
        as_matrix(x), strided(call.weight), strided_or_none(call.bias), strided(pool.states),
        strided(pool.state_indices), y, len(pool.states),
        ACTIVATION=call.activation, CHANNELS=channels, WIDTH=width, BLOCK_CHANNELS=_BLOCK_CHANNELS,
        num_warps=2, **pdl_options(x, len(x)),
    )
    return y
