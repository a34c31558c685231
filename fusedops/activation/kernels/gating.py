"""Device code for gated activations."""

import triton
import triton.language as tl

from fusedops.activation.reference import GPT_OSS_LIMIT, GPT_OSS_SHARPNESS

_LIMIT = tl.constexpr(GPT_OSS_LIMIT)
_SHARPNESS = tl.constexpr(GPT_OSS_SHARPNESS)
_SQRT_HALF = tl.constexpr(0.7071067811865476)
_INVERSE_SQRT_2_PI = tl.constexpr(0.3989422804014327)
_GELU_CUBIC = tl.constexpr(0.044715)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def sigmoid(x: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    """The approximation takes half the instructions. It loses subnormals and two bits of fp32."""
    if APPROXIMATE:
        root = tl.rsqrt(1.0 + tl.exp2(x * -_LOG2_E))
        result = root * root
    else:
        result = tl.sigmoid(x)
    return result


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, NAME: tl.constexpr, APPROXIMATE: tl.constexpr = False
) -> tl.tuple:
    """act(gate) * up, and its derivatives with respect to both. Unused ones compile away."""
    d_gate, d_up = 1.0, 1.0
    if NAME == "gpt_oss":
        d_gate, d_up = (gate <= _LIMIT).to(tl.float32), (tl.abs(up) <= _LIMIT).to(tl.float32)
        gate = tl.minimum(gate, _LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -_LIMIT, _LIMIT, tl.PropagateNan.ALL) + 1.0

    # Each activation is gate * cdf(gate), and pdf is the cdf's derivative.
    if NAME == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(gate * _SQRT_HALF)
        pdf = tl.exp(-0.5 * gate * gate) * _INVERSE_SQRT_2_PI
    elif NAME == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 u).
        cubic = _GELU_CUBIC * gate * gate
        cdf = sigmoid(4.0 * _INVERSE_SQRT_2_PI * gate * (1.0 + cubic), APPROXIMATE)
        pdf = cdf * (1.0 - cdf) * (4.0 * _INVERSE_SQRT_2_PI) * (1.0 + 3.0 * cubic)
    else:
        SHARPNESS: tl.constexpr = _SHARPNESS if NAME == "gpt_oss" else 1.0
        cdf = sigmoid(gate * SHARPNESS, APPROXIMATE)
        pdf = cdf * (1.0 - cdf) * SHARPNESS
    return gate * cdf * up, (cdf + gate * pdf) * up * d_gate, gate * cdf * d_up


@triton.jit
def elementwise_tile(
    num_rows: tl.tensor, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's rows, columns and mask. Neighbouring programs touch neighbouring memory."""
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    program = tl.program_id(0)
    rows = (program // COLUMN_TILES).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = (program % COLUMN_TILES) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    return rows, columns, (rows < num_rows)[:, None] & (columns < WIDTH)[None, :]
