"""Which GEMMs suit Hopper's kernels, and the noise on which their first-use trials are held.

A layer's experts don't fit in a trial's memory. So the noise has fewer of them, each of the call's
size and with about as many rows.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.moe.call import MoeCall, SortedAssignments, is_transposed
from fusedops.moe.configs import MAX_BLOCK_M
from fusedops.moe.kernels.sm90.epilogues import STRIP
from fusedops.moe.kernels.sm90.pipeline import BLOCK_N
from fusedops.moe.kernels.sort import sort_assignments
from fusedops.runtime.arguments import suits_tma
from fusedops.runtime.launch import device_facts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.trials import MAX_BYTES

# Of the noise and both results, in 16-bit values. Comparing them takes the rest of MAX_BYTES.
_MOST_VALUES = 3 * MAX_BYTES // 8
_MOST_MATRIX_VALUES = 5 * MAX_BYTES // 16  # of those, for one expert's weights or gradients
_MOST_ROWS = 4096  # of an expert. Calls with more share one verdict.


class ShapeClass(NamedTuple):
    dtype: torch.dtype
    experts: int
    n: int
    k: int
    rows_below: int  # of an expert, on average
    options: tuple[Any, ...]


def shape_class(x: Tensor, sizes: tuple[int, ...], num_rows: int, *options: Any) -> ShapeClass:
    experts, n, k = sizes
    rows = next_power_of_2(min(ceil_div(num_rows, experts), _MOST_ROWS))
    return ShapeClass(x.dtype, experts, n, k, rows, options)


def suits_hopper(max_rows: int, sizes: tuple[int, ...], copies: int, *matrices: Tensor) -> bool:
    """For [E, N, K], of which a trial holds `copies`, and the matrices whose rows are read."""
    (experts, n, k), facts = sizes, device_facts(matrices[0])
    return (
        max_rows == MAX_BLOCK_M and facts.has_wgmma and facts.runs_ptx and experts > 0
        and n > BLOCK_N.value // 2 and n % STRIP.value == k % STRIP.value == 0
        and copies * n * k <= _MOST_MATRIX_VALUES
        # `token_pointers` reaches a row by an int32 count of 16 bytes.
        and all(x.itemsize == 2 and suits_tma(x) and len(x) * x.stride(0) < 2**34 for x in matrices)
    )


class Noise:
    """Random arguments, for as many experts as fit."""

    def __init__(
        self, generator: torch.Generator, like: Tensor, num_experts: int, num_rows: int,
        top_k: int, expert_values: int, row_values: int,
    ) -> None:
        """The trial holds so many values for each expert, and for each of their rows."""
        self.generator, self.dtype, self.device = generator, like.dtype, like.device
        fitting = (_MOST_VALUES - expert_values) // row_values
        rows = clamp(min(ceil_div(num_rows, num_experts), fitting), 1, _MOST_ROWS)
        # A power of two, because the fallback is compiled for each number of experts.
        fitting = max(_MOST_VALUES // (expert_values + rows * row_values), 1)
        self.experts = min(num_experts, 1 << (fitting.bit_length() - 1))
        self.tokens = ceil_div(self.experts * rows, top_k)
        self.rows = self.tokens * top_k
        self.ids = torch.randint(
            self.experts, (self.tokens, top_k), generator=generator, device=self.device,
            dtype=torch.int32,
        )
        self.assignments: SortedAssignments = sort_assignments(self.ids, self.experts)

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return values.normal_(0, std, generator=self.generator)

    def weight(self, like: Tensor) -> Tensor:
        _, n, k = like.shape
        if is_transposed(like):
            return self.normal(self.experts, k, n, std=k**-0.5).mT
        return self.normal(self.experts, n, k, std=k**-0.5)

    def bias(self, like: Tensor | None) -> Tensor | None:
        return None if like is None else self.normal(self.experts, like.shape[1], dtype=like.dtype)

    def call(self, like: MoeCall) -> MoeCall:
        return like._replace(
            weights=self.normal(*self.ids.shape, dtype=like.weights.dtype), ids=self.ids,
            gate_up_bias=self.bias(like.gate_up_bias), down_bias=None,
        )
