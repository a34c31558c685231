"""RoPE on queries and keys in one launch. Run inversely, it is its own backward."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import RopeTables
from fusedops.attention.configs import heads_per_program, streaming_warps
from fusedops.attention.kernels.common.heads import head_pointers, load_angles, rotate, token_heads
from fusedops.runtime.arguments import as_matrix, strided
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div


@triton.jit
def rotate_heads(
    x: tl.tuple, out: tl.tensor, token: tl.tensor, heads: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:
    BLOCK_HALF: tl.constexpr = cos.shape[1]
    source = head_pointers(x, token, heads)
    target = out + (token * HEADS + heads[:, None]) * HEAD_DIM
    is_head = (heads < HEADS)[:, None]
    if INTERLEAVED:
        # Loaded whole and split in registers: every other value would be a 2-byte load.
        features = tl.arange(0, 2 * BLOCK_HALF)[None, :]
        mask = is_head & (features < 2 * HALF)
        values = tl.load(source + features, mask).to(tl.float32)
        first, second = tl.split(tl.reshape(values, (heads.shape[0], BLOCK_HALF, 2)))
        first, second = rotate(first, second, cos, sin)
        tl.store(target + features, tl.interleave(first, second), mask)
    else:
        features = tl.arange(0, BLOCK_HALF)[None, :]
        mask = is_head & (features < HALF)
        first = tl.load(source + features, mask).to(tl.float32)  # [BLOCK_HEADS, BLOCK_HALF]
        second = tl.load(source + HALF + features, mask).to(tl.float32)
        first, second = rotate(first, second, cos, sin)
        tl.store(target + features, first, mask)
        tl.store(target + HALF + features, second, mask)
    if HEAD_DIM > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, triton.next_power_of_2(HEAD_DIM - 2 * HALF))[None, :]
        rest_mask = is_head & (rest < HEAD_DIM)
        tl.store(target + rest, tl.load(source + rest, rest_mask), rest_mask)


@triton.jit(do_not_specialize=["max_position"])
def rope_kernel(
    q: tl.tuple, k: tl.tuple, positions: tl.tuple, cos: tl.tuple, sin: tl.tuple,
    q_out: tl.tensor, k_out: tl.tensor, max_position: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr, INVERSE: tl.constexpr, BLOCK_HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    cosines, sines = load_angles(positions, cos, sin, max_position, token, HALF)
    if INVERSE:
        sines = -sines
    Q_BLOCKS: tl.constexpr = (Q_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    if tl.program_id(1) < Q_BLOCKS:
        rotate_heads(q, q_out, token, heads, cosines, sines, Q_HEADS, HEAD_DIM, HALF, INTERLEAVED)
    else:
        heads -= Q_BLOCKS * BLOCK_HEADS
        rotate_heads(k, k_out, token, heads, cosines, sines, K_HEADS, HEAD_DIM, HALF, INTERLEAVED)


def rope(
    q: Tensor, k: Tensor, tables: RopeTables, interleaved: bool, inverse: bool
) -> tuple[Tensor, Tensor]:
    positions, cos, sin = tables
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    num_tokens, q_heads, head_dim = q.shape
    k_heads = k.shape[1]
    block_heads = heads_per_program(max(q_heads, k_heads), head_dim)
    launch(
        rope_kernel,
        (num_tokens, ceil_div(q_heads, block_heads) + ceil_div(k_heads, block_heads)),
        token_heads(q), token_heads(k), strided(positions), as_matrix(cos), as_matrix(sin),
        q_out, k_out, cos.shape[0],
        Q_HEADS=q_heads, K_HEADS=k_heads, HEAD_DIM=head_dim, HALF=cos.shape[1],
        INTERLEAVED=interleaved, INVERSE=inverse, BLOCK_HEADS=block_heads,
        num_warps=streaming_warps(block_heads * cos.shape[1]),
    )
    return q_out, k_out
