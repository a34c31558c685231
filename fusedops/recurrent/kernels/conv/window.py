"""Device code that the convolution's kernels share.

A tile is [runs, channels], and each of its rows walks a run of consecutive tokens. A token's
neighbours are thus other tiles in the same thread's registers, and not other rows of one tile.
"""

import triton
import triton.language as tl

from fusedops.recurrent.kernels.sequences import Span
from fusedops.runtime.tiles import load_vector

# At least W - 1, so that only a sequence's first run reaches back into its initial state.
RUN = tl.constexpr(8)


@triton.jit
def load_filter(
    weight: tl.tuple, bias: tl.tuple | None, channels: tl.tensor, mask: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """The W taps, oldest first, and the bias."""
    pointer, channel_stride, tap_stride = weight
    pointers = pointer + channels.to(tl.int64) * channel_stride
    taps: tl.tuple = ()
    for _ in tl.static_range(WIDTH):
        taps += (tl.load(pointers, mask, other=0.0).to(tl.float32),)
        pointers += tap_stride
    if bias is None:
        offset = tl.zeros(channels.shape, tl.float32)
    else:
        offset = load_vector(bias, channels, mask)
    return taps, offset


@triton.jit
def state_pointers(
    states: tl.tuple, index: tl.tensor, channels: tl.tensor, column: tl.tensor
) -> tl.tensor:
    pointer, state_stride, channel_stride, column_stride = states
    start = pointer + index.to(tl.int64) * state_stride + tl.cast(column, tl.int64) * column_stride
    return start + channels.to(tl.int64) * channel_stride


@triton.jit
def load_state(
    states: tl.tuple | None, index: tl.tensor, channels: tl.tensor, mask: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """A state's W - 1 columns, oldest first. They are zero if there are no states."""
    columns: tl.tuple = ()
    for column in tl.static_range(WIDTH - 1):
        if states is None:
            values = tl.zeros(channels.shape, tl.float32)
        else:
            values = tl.load(state_pointers(states, index, channels, column), mask, other=0.0)
        columns += (values.to(tl.float32),)
    return columns


@triton.jit
def load_tokens(
    matrix: tl.tuple, span: Span, positions: tl.tensor, channels: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Zero outside the sequence."""
    pointer, row_stride = matrix
    pointers = pointer + (span.start + positions).to(tl.int64) * row_stride + channels
    return tl.load(pointers, mask & (positions >= 0) & (positions < span.live), other=0.0)


@triton.jit
def load_window(
    x: tl.tuple, history: tl.tuple, span: Span, starts: tl.tensor, channels: tl.tensor,
    mask: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tuple:
    """The W - 1 inputs before each of `starts`, and then COUNT more."""
    window: tl.tuple = ()
    for step in tl.static_range(WIDTH - 1 + COUNT):
        inputs = load_tokens(x, span, starts + (step - WIDTH + 1), channels, mask).to(tl.float32)
        if step < WIDTH - 1:
            inputs = tl.where(starts == 0, history[step], inputs)
        window += (inputs,)
    return window


@triton.jit
def convolve(
    window: tl.tuple, taps: tl.tuple, bias: tl.tensor, STEP: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    total = bias + window[STEP] * taps[0]
    for tap in tl.static_range(1, WIDTH):
        total += window[STEP + tap] * taps[tap]
    return total
