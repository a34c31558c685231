"""The row norms of W + s B A, from the base, cross and Gram terms of their squares."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.dora.configs import dora_norm_config
from fusedops.dora.reference import packed_rows, root_of, row_chunks, times_gram
from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.kernels.dequantize import dequantize
from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div


@triton.jit
def load_tile(
    matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    pointer, row_stride, column_stride = matrix
    pointers = pointer + rows[:, None].to(tl.int64) * row_stride
    pointers += columns[None, :].to(tl.int64) * column_stride
    return tl.load(pointers, (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :], 0.0)


@triton.jit
def dora_norm_terms_kernel(
    w: tl.tuple, a: tl.tuple, b: tl.tuple, b_gram: tl.tuple, terms: tl.tensor, scaling: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, RANK: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    """One program sums the base term, and one more runs for each tile of the rank."""
    TERMS: tl.constexpr = (RANK + BLOCK_RANK - 1) // BLOCK_RANK + 1
    term = tl.program_id(0) % TERMS
    offs_n = tl.program_id(0) // TERMS * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, BLOCK_K)
    if term == 0:
        squares = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
        for first in tl.range(0, K, BLOCK_K, num_stages=3):
            values = load_tile(w, offs_n, first + offs_k, N, K).to(tl.float32)
            squares += values * values
        tl.store(terms + offs_n * TERMS, tl.sum(squares, axis=1), offs_n < N)
    else:
        offs_r = (term - 1) * BLOCK_RANK + tl.arange(0, BLOCK_RANK)
        cross = tl.zeros((BLOCK_RANK, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            a_tile = load_tile(a, offs_r, first + offs_k, RANK, K)  # [BLOCK_RANK, BLOCK_K]
            w_tile = load_tile(w, offs_n, first + offs_k, N, K).to(a_tile.dtype)
            # Cast on the left, W would lie in registers that wgmma reads while they are refilled.
            cross = tl.dot(a_tile, tl.trans(w_tile), cross, input_precision=PRECISION)
        both = 2.0 * tl.trans(cross) + scaling * load_tile(b_gram, offs_n, offs_r, N, RANK)
        both *= load_tile(b, offs_n, offs_r, N, RANK).to(tl.float32)
        tl.store(terms + offs_n * TERMS + term, scaling * tl.sum(both, axis=1), offs_n < N)


def _squares(w: Tensor, a: Tensor, b: Tensor, b_gram: Tensor, scaling: float) -> Tensor:
    (n, k), rank = w.shape, len(a)
    config = dora_norm_config(rank, w.itemsize, a.itemsize, device_facts(w))
    num_terms = ceil_div(rank, config.block_rank) + 1
    terms = w.new_empty(n, num_terms, dtype=torch.float32)
    launch(
        dora_norm_terms_kernel,
        (ceil_div(n, config.block_n) * num_terms,),
        strided(w), strided(a), strided(b), strided(b_gram), terms, scaling,
        N=n, K=k, RANK=rank, PRECISION=dot_precision(a.dtype), BLOCK_N=config.block_n,
        BLOCK_RANK=config.block_rank, BLOCK_K=config.block_k, **gemm_options(config),
    )
    return terms.sum(-1)


def dora_norm(lora_a: Tensor, lora_b: Tensor, weight: Tensor, scaling: float) -> Tensor:
    with torch.autocast("cuda" if weight.is_cuda else "cpu", enabled=False):
        return root_of(_squares(weight, lora_a, lora_b, times_gram(lora_a, lora_b), scaling))


def dora_norm_quantized(
    lora_a: Tensor, lora_b: Tensor, weight: PackedWeight, scaling: float
) -> Tensor:
    """A chunk of rows at a time is dequantized into scratch, in fp32 so that no value changes."""
    with torch.autocast("cuda" if lora_a.is_cuda else "cpu", enabled=False):
        b_gram = times_gram(lora_a, lora_b)
        squares = b_gram.new_empty(len(lora_b))
        for rows in row_chunks(weight.shape):
            w = dequantize(packed_rows(weight, rows), squares)
            squares[rows] = _squares(w, lora_a, lora_b[rows], b_gram[rows], scaling)
            del w
        return root_of(squares)
