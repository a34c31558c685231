"""The causal convolution over packed sequences, with their final states, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.recurrent.call import ConvCall, Sequences
from fusedops.recurrent.configs import conv_config
from fusedops.recurrent.kernels.activations import activate
from fusedops.recurrent.kernels.conv.window import (
    RUN,
    convolve,
    load_filter,
    load_state,
    load_tokens,
    load_window,
    state_pointers,
)
from fusedops.recurrent.kernels.sequences import count_tiles, find_span
from fusedops.runtime.arguments import as_matrix, strided, strided_or_none
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.sizes import ceil_div


@triton.jit(do_not_specialize=["batch", "num_tokens"])
def causal_conv_kernel(
    x: tl.tuple, weight: tl.tuple, bias: tl.tuple | None, cu_seqlens: tl.tuple,
    initial_state: tl.tuple | None, y: tl.tensor, final_state: tl.tuple | None,
    batch: tl.tensor, num_tokens: tl.tensor,
    ACTIVATION: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, RUNS: tl.constexpr,
) -> None:
    span, first = find_span(cu_seqlens, tl.program_id(0), batch, num_tokens, BLOCK_TOKENS)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    mask = channels < CHANNELS
    owns_state = mask & (first == 0) & (span.idx < batch)
    taps, offset = load_filter(weight, bias, channels, mask, WIDTH)  # each [1, BLOCK_CHANNELS]
    history = load_state(initial_state, span.idx, channels, owns_state, WIDTH)

    for position in range(first, tl.minimum(first + BLOCK_TOKENS, span.length), RUNS * RUN):
        starts = position + RUN * tl.arange(0, RUNS)[:, None]
        # Each [RUNS, BLOCK_CHANNELS].
        window = load_window(x, history, span, starts, channels, mask, WIDTH, RUN)
        for step in tl.static_range(RUN):
            sums = convolve(window, taps, offset, step, WIDTH)
            out, _ = activate(sums, ACTIVATION, y.dtype.element_ty)
            pointers = y + (span.start + starts + step).to(tl.int64) * CHANNELS + channels
            out = tl.where(span.idx < batch, out, 0.0)
            tl.store(pointers, out, mask & (starts + step < span.length))

    if final_state is not None:
        for column in tl.static_range(WIDTH - 1):
            source = span.length + (column - WIDTH + 1)
            inputs = load_tokens(x, span, source, channels, owns_state).to(tl.float32)
            # A short sequence keeps some of its initial state.
            for older in tl.static_range(column, WIDTH - 1):
                inputs = tl.where(span.length == older - column, history[older], inputs)
            tl.store(state_pointers(final_state, span.idx, channels, column), inputs, owns_state)


def causal_conv1d(call: ConvCall, sequences: Sequences) -> tuple[Tensor, Tensor]:
    x, (channels, width) = call.x, call.weight.shape
    y = x.new_empty(x.shape)
    final_state = x.new_empty(sequences.num_final_states, *call.state_shape)
    config = conv_config(width, False, device_facts(x))
    num_tiles = count_tiles(x, sequences.batch, config.block_tokens)
    launch(
        causal_conv_kernel, (num_tiles, ceil_div(channels, config.block_channels)),
        as_matrix(x), strided(call.weight), strided_or_none(call.bias),
        strided(sequences.cu_seqlens), strided_or_none(sequences.initial_state),
        y, strided(final_state) if sequences.return_state else None, sequences.batch, len(x),
        ACTIVATION=call.activation, CHANNELS=channels, WIDTH=width,
        BLOCK_TOKENS=config.block_tokens, BLOCK_CHANNELS=config.block_channels,
        RUNS=config.num_warps, num_warps=config.num_warps,
    )
    return y, final_state
