"""From sampling parameters to what the sampler reads, and from logits to log-probabilities."""

import hashlib
import struct

import numpy as np
import torch
from torch import Tensor

from fusedops.engine.params import SamplingParams
from fusedops.engine.scheduler import Chunk
from fusedops.sampling.ops import sample

# Eight 32-bit words: temperature, min_p, top_k, top_p, the key, logprobs or -1, and a spare.
_SETTINGS = struct.Struct("<ffif8sii")
_KEY, _LOGPROBS = 4, 6
_KEY_STEP = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)  # the golden ratio


def draw_settings(params: SamplingParams, seed: int, vocab_size: int) -> bytes:
    key = hashlib.blake2b(hex(seed).encode(), digest_size=8).digest()
    count = params.logprobs
    count = -1 if count is None else vocab_size if count < 0 else min(count, vocab_size)
    temperature, top_k = min(params.temperature, 1e30), min(params.top_k, vocab_size)
    return _SETTINGS.pack(temperature, params.min_p, top_k, params.top_p, key, count, 0)


def settings_table(chunks: list[Chunk], padded_to: int = 0) -> np.ndarray:
    """A row for each draw. Its key follows from the seed and the position, so neither the batch
    nor a preemption changes it. Padding is greedy.
    """
    last = [sequence.draw_settings for sequence, _, _, is_last in chunks if is_last]
    rows = bytearray(b"".join(last).ljust(padded_to * _SETTINGS.size, b"\0"))
    table = np.frombuffer(rows, np.uint32).reshape(-1, 8)
    positions = np.fromiter([end for _, _, end, is_last in chunks if is_last], np.uint32, len(last))
    table[: len(last), _KEY : _KEY + 2] += positions[:, None] * _KEY_STEP
    table[len(last) :, _LOGPROBS] = 2**32 - 1
    return table.view(np.int32)


def draw(logits: Tensor, table: Tensor) -> Tensor:
    floats = table.view(torch.float32)
    keys = table[:, _KEY : _KEY + 2]
    return sample(logits, floats[:, 0], floats[:, 1], table[:, 2], floats[:, 3], keys)


def logprob_requests(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The draws that ask for log-probabilities, and for how many of the likeliest tokens'."""
    (rows,) = (table[:, _LOGPROBS] >= 0).nonzero()
    return rows, table[rows, _LOGPROBS]


def top_logprobs(logits: Tensor, tokens: Tensor, count: int) -> list[Tensor]:
    """Each drawn token's log-probability and rank, and the `count` likeliest with their ids."""
    logprobs = logits.float().log_softmax(-1)
    own = logprobs.gather(1, tokens[:, None].long())
    values, ids = logprobs.topk(count)
    return [own[:, 0], (logprobs > own).sum(-1, dtype=torch.int32) + 1, values, ids.int()]
