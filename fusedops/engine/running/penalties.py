"""The repetition, presence and frequency penalties, with vLLM's meanings.

The device keeps no counts. Each step brings them, so running a step twice, as the capture of a CUDA
graph does, changes nothing. The host may not have seen a sequence's newest token yet, so that one
is counted on the device.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fusedops.engine.params import SamplingParams
from fusedops.engine.scheduling.scheduler import Chunk
from fusedops.runtime.sizes import next_power_of_2

_MIN_PADDED_PAIRS = 4096  # so that CUDA graphs see few shapes


def penalties_of(params: SamplingParams) -> tuple[float, float, float] | None:
    """Return the repetition, presence and frequency penalties, or None if all are off."""
    repetition = min(max(float(params.repetition_penalty), 1e-30), 1e30)  # within fp32's range
    penalties = repetition, float(params.presence_penalty), float(params.frequency_penalty)
    return None if penalties == (1, 0, 0) else penalties


def penalty_inputs(chunks: list[Chunk], padded_to: int) -> list[tuple[np.ndarray, tuple[int, ...]]]:
    """Return the arrays that `penalize` takes, each with its padded shape. Most steps have none."""
    if not any(sequence.penalties for sequence, _, _, _ in chunks):
        return []
    rows, penalties, counted, num_pairs = [], [], [], 0
    sampled = [(sequence, end) for sequence, _, end, is_last in chunks if is_last]
    for row, (sequence, end) in enumerate(sampled):
        if (counts := sequence.token_counts) is not None:
            has_generated = end > counts.prompt_length
            counted.append(counts.pairs(sequence.tokens, end - has_generated))
            num_pairs += len(counted[-1]) // 2
            rows.append((row, num_pairs, sequence.tokens[end - 1], has_generated))
            penalties.append(sequence.penalties)
    if not rows:
        return []
    table = np.hstack([np.array(rows, np.int32), np.array(penalties, np.float32).view(np.int32)])
    table = table[np.arange(max(len(rows), padded_to)).clip(max=len(rows) - 1)]
    pairs = np.frombuffer(b"".join(counted), np.int32)
    return [(table, table.shape), (pairs, (max(next_power_of_2(num_pairs), _MIN_PADDED_PAIRS), 2))]


def penalize(
    logits: Tensor, table: Tensor, pairs: Tensor, fill_placeholders: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the logits [B, V] in fp32, with the penalties applied.

    Args:
        table: [R, 7], for each penalized row: its index in `logits`, where its pairs end, its
            newest token, 1 if that was generated, and the bits of the three penalties.
        pairs: [N, 2], each row's distinct tokens and their counts, less a newest generated one.
        fill_placeholders: turns a placeholder into the token that the last step sampled.

    Padding repeats the last row and the last pair, and so writes the same value again.
    """
    rows, ends, newest, is_generated = table[:, :4].T.contiguous()
    newest, penalties = fill_placeholders(newest), table[:, 4:].view(torch.float32)
    starts = rows.long() * logits.shape[1]
    flat, result = logits.flatten(), logits.to(torch.float32, copy=True).flatten()

    def write(places: Tensor, counts: Tensor, penalties: Tensor) -> None:
        values, (repetition, presence, frequency) = flat[places].float(), penalties.unbind(1)
        values = torch.where(values > 0, values / repetition, values * repetition)
        result.scatter_(0, places, values - frequency * counts - presence * (counts > 0))

    # This stands if the newest token is new to its sequence. Otherwise its pair overwrites it.
    write(starts + newest, is_generated, penalties)
    indices = torch.arange(len(pairs), dtype=torch.int32, device=pairs.device).minimum(ends[-1] - 1)
    owners = torch.searchsorted(ends, indices, right=True)
    tokens, counts = pairs[indices].unbind(1)
    counts = counts + (tokens == newest[owners]) * is_generated[owners]
    write(starts[owners] + tokens, counts, penalties[owners])
    return result.view(logits.shape)
