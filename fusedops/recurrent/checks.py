"""Argument checks that the ops of linear attention share."""

from collections.abc import Collection

import numpy as np
import torch

from fusedops.attention.checks import check_boundaries, check_indices
from fusedops.recurrent.call import ConvCall, DeltaCall, Sequences, StatePool
from fusedops.runtime.checks import (
    check_dtype,
    check_range,
    check_shape,
    check_values_in_range,
    host_values,
)


def check_sequences(
    sequences: Sequences, dtypes: Collection[torch.dtype], **state_dims: int
) -> None:
    check_indices("cu_seqlens", sequences.cu_seqlens, **{"B + 1": None})
    check_range("cu_seqlens's length", sequences.cu_seqlens.shape[0], 1)
    if sequences.initial_state is not None:
        check_shape("initial_state", sequences.initial_state, B=sequences.batch, **state_dims)
        check_dtype("initial_state", sequences.initial_state, dtypes)


def check_pool(
    pool: StatePool, num_tokens: int, dtypes: Collection[torch.dtype], **state_dims: int
) -> None:
    check_shape("states", pool.states, N=None, **state_dims)
    check_dtype("states", pool.states, dtypes)
    check_indices("state_indices", pool.state_indices, T=num_tokens)
    layout = zip(pool.states.shape, pool.states.stride(), strict=True)
    if 0 not in pool.states.shape and any(size > 1 and stride == 0 for size, stride in layout):
        raise ValueError("states is an expanded view, expected memory of its own for each value")


def check_cu_seqlens(call: DeltaCall | ConvCall, sequences: Sequences) -> None:
    check_boundaries("cu_seqlens", host_values(sequences.cu_seqlens), len(call[0]))


def check_state_indices(call: DeltaCall | ConvCall, pool: StatePool) -> None:
    indices = host_values(pool.state_indices)
    used, counts = np.unique(indices[indices >= 0], return_counts=True)
    check_values_in_range("state_indices", used, 0, len(pool.states) - 1)
    if (repeated := used[counts > 1]).size:
        raise ValueError(
            f"state_indices holds {repeated[0]} more than once, expected no duplicates"
        )
