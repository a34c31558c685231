"""A step's chunks, as the tensors that the model reads."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops.engine.scheduler import Chunk

_ALIGNMENT = 4  # int32s. Triton compiles anew for a pointer that isn't 16-byte aligned.


class Batch(NamedTuple):
    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T]
    cu_seqlens_q: Tensor  # [B + 1]
    seqlens_k: Tensor  # [B]
    page_table: Tensor  # [B, max_pages]
    logit_rows: Tensor  # the tokens whose logits are wanted


def make_batch(chunks: list[Chunk], page_size: int, device: torch.device) -> Batch:
    token_ids: list[int] = []
    table = np.zeros((len(chunks), max(len(chunk.sequence.pages) for chunk in chunks)), np.int32)
    for row, (sequence, start, end) in enumerate(chunks):
        token_ids += sequence.tokens[start:end]
        table[row, : len(sequence.pages)] = sequence.pages
    ends = np.array([chunk.end for chunk in chunks])
    lengths = ends - [chunk.start for chunk in chunks]
    boundaries = np.concatenate([[0], lengths.cumsum()])
    owners = np.repeat(np.arange(len(chunks)), lengths)
    positions = np.arange(len(token_ids)) + (ends - boundaries[1:])[owners]
    slots = table[owners, positions // page_size] * page_size + positions % page_size
    logit_rows = boundaries[1:][[chunk.is_last for chunk in chunks]] - 1
    arrays = [np.array(token_ids), positions, slots, boundaries, ends, table, logit_rows]
    return Batch(*_transfer_together(arrays, device))


def _transfer_together(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    starts = np.cumsum([0] + [array.size + -array.size % _ALIGNMENT for array in arrays]).tolist()
    host = np.zeros(starts.pop(), np.int32)
    for array, start in zip(arrays, starts, strict=True):
        host[start : start + array.size] = array.ravel()
    flat = torch.from_numpy(host).to(device)
    return [flat[i : i + a.size].view(a.shape) for a, i in zip(arrays, starts, strict=True)]
