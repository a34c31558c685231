"""The causal convolution's gradients. Those of the filter are summed in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.norm.kernels.column_sum import column_sum
from fusedops.recurrent.call import ConvCall, ConvGrads, Sequences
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


@triton.jit
def _input_grad(
    grad_sums: tl.tuple, taps: tl.tuple, grad_kept: tl.tuple | None, to_end: tl.tensor,
    STEP: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:
    """The gradient of the input at STEP of each run, from the W outputs that saw it and from the
    final state. STEP is negative for the initial state. `to_end` counts from each run's start.
    """
    total = tl.zeros(grad_sums[0].shape, tl.float32)
    for later in tl.static_range(WIDTH):
        if STEP + later >= 0:
            total += grad_sums[STEP + later] * taps[WIDTH - 1 - later]
    if grad_kept is not None:
        for column in tl.static_range(WIDTH - 1):
            total += tl.where(to_end == STEP + WIDTH - 1 - column, grad_kept[column], 0.0)
    return total


@triton.jit(do_not_specialize=["batch", "num_tokens"])
def causal_conv_backward_kernel(
    grad_y: tl.tuple, x: tl.tuple, weight: tl.tuple, bias: tl.tuple | None, cu_seqlens: tl.tuple,
    initial_state: tl.tuple | None, grad_final_state: tl.tuple | None,
    grad_x: tl.tensor, grad_initial_state: tl.tuple | None, partials: tl.tensor,
    batch: tl.tensor, num_tokens: tl.tensor,
    ACTIVATION: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, RUNS: tl.constexpr,
) -> None:
    span, first = find_span(cu_seqlens, tl.program_id(0), batch, num_tokens, BLOCK_TOKENS)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    mask = channels < CHANNELS
    has_state = mask & (span.idx < batch)
    taps, offset = load_filter(weight, bias, channels, mask, WIDTH)  # each [1, BLOCK_CHANNELS]
    history = load_state(initial_state, span.idx, channels, has_state & (first == 0), WIDTH)
    grad_kept = None
    if grad_final_state is not None:
        grad_kept = load_state(grad_final_state, span.idx, channels, has_state, WIDTH)
    grad_bias = tl.zeros((RUNS, BLOCK_CHANNELS), tl.float32)
    grad_taps: tl.tuple = ()
    for _tap in tl.static_range(WIDTH):
        grad_taps += (grad_bias,)

    # An empty sequence takes one step too, to hand its state's gradient back.
    end = tl.minimum(first + BLOCK_TOKENS, tl.maximum(span.length, 1))
    for position in range(first, end, RUNS * RUN):
        starts = position + RUN * tl.arange(0, RUNS)[:, None]
        # A run's inputs reach W - 1 outputs past its end. Each tile is [RUNS, BLOCK_CHANNELS].
        window = load_window(x, history, span, starts, channels, mask, WIDTH, RUN + WIDTH - 1)
        grad_sums: tl.tuple = ()
        for step in tl.static_range(RUN + WIDTH - 1):
            sums = convolve(window, taps, offset, step, WIDTH)
            _, slope = activate(sums, ACTIVATION, grad_x.dtype.element_ty)
            grad_out = load_tokens(grad_y, span, starts + step, channels, mask).to(tl.float32)
            grad_sums += (grad_out * slope,)

        updated: tl.tuple = ()
        for tap in tl.static_range(WIDTH):
            grad_tap = grad_taps[tap]
            for step in tl.static_range(RUN):
                grad_tap += grad_sums[step] * window[step + tap]
            updated += (grad_tap,)
        grad_taps = updated

        to_end = span.length - starts
        for step in tl.static_range(RUN):
            grad_bias += grad_sums[step]
            grad = _input_grad(grad_sums, taps, grad_kept, to_end, step, WIDTH)
            pointers = grad_x + (span.start + starts + step).to(tl.int64) * CHANNELS + channels
            tl.store(pointers, grad, mask & (step < to_end))
        if grad_initial_state is not None:
            if position == 0:
                for column in tl.static_range(WIDTH - 1):
                    grad = _input_grad(
                        grad_sums, taps, grad_kept, to_end, column - WIDTH + 1, WIDTH
                    )
                    first_run = tl.sum(tl.where(starts == 0, grad, 0.0), 0, keep_dims=True)
                    state = state_pointers(grad_initial_state, span.idx, channels, column)
                    tl.store(state, first_run, has_state)

    # This tile's row of `partials` is the weight's [C, W], and then the bias's [C].
    partial = partials + tl.program_id(0).to(tl.int64) * (CHANNELS * (WIDTH + 1))
    for tap in tl.static_range(WIDTH):
        tl.store(partial + channels * WIDTH + tap, tl.sum(grad_taps[tap], 0, keep_dims=True), mask)
    tl.store(partial + CHANNELS * WIDTH + channels, tl.sum(grad_bias, 0, keep_dims=True), mask)


def causal_conv1d_backward(
    call: ConvCall, sequences: Sequences, grad_y: Tensor, grad_state: Tensor | None
) -> ConvGrads:
    (x, weight, bias, activation), initial_state = call, sequences.initial_state
    channels, width = weight.shape
    config = conv_config(width, True, device_facts(x))
    num_tiles = count_tiles(x, sequences.batch, config.block_tokens)
    grad_x, grad_initial_state = x.new_empty(x.shape), sequences.new_state_grad(x)
    partials = x.new_empty(num_tiles, channels * (width + 1), dtype=torch.float32)
    launch(
        causal_conv_backward_kernel, (num_tiles, ceil_div(channels, config.block_channels)),
        as_matrix(grad_y), as_matrix(x), strided(weight), strided_or_none(bias),
        strided(sequences.cu_seqlens), strided_or_none(initial_state), strided_or_none(grad_state),
        grad_x, None if initial_state is None else strided(grad_initial_state), partials,
        sequences.batch, len(x),
        ACTIVATION=activation, CHANNELS=channels, WIDTH=width,
        BLOCK_TOKENS=config.block_tokens, BLOCK_CHANNELS=config.block_channels,
        RUNS=config.num_warps, num_warps=config.num_warps,
    )
    weight_partials, bias_partials = partials.split([channels * width, channels], dim=1)
    return ConvGrads(
        grad_x,
        column_sum(weight_partials, weight.dtype).view(channels, width),
        x.new_empty(0) if bias is None else column_sum(bias_partials, bias.dtype),
        grad_initial_state,
    )
