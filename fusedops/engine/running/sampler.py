"""Packs sampling parameters for the sampling kernel, and computes logprobs."""

import hashlib
import struct
from array import array
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops.engine.outputs import Logprob
from fusedops.engine.params import SamplingParams
from fusedops.engine.scheduling.scheduler import Chunk
from fusedops.runtime.sizes import next_power_of_2
from fusedops.sampling.ops import sample

NON_FINITE = -1  # in the place of a token

# Eight 32-bit words: temperature, min_p, top_k, top_p, the RNG key, logprobs or -1, and a spare.
_ROW = struct.Struct("<ffif8sii")
_TOP_K, _TOP_P, _KEY, _LOGPROBS = 2, 3, 4, 6
_KEY_STEP = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)  # the golden ratio


def top_count(requested: int, vocab_size: int) -> int:
    """How many of the likeliest tokens `logprobs` or `prompt_logprobs` asks for."""
    return vocab_size if requested < 0 else min(int(requested), vocab_size)


def request_seed(seed: int, prompt: list[int]) -> int:
    """Mix a request's seed with its prompt, so that requests that share a seed share no noise."""
    digest = hashlib.blake2b(hex(seed).encode() + b":" + array("i", prompt).tobytes())
    return int.from_bytes(digest.digest()[:16])


def sampling_row(params: SamplingParams, seed: int, vocab_size: int) -> bytes:
    """Pack one completion's row of the sampling table."""
    key = hashlib.blake2b(hex(seed).encode(), digest_size=8).digest()
    count = -1 if params.logprobs is None else top_count(params.logprobs, vocab_size)
    temperature, top_k = min(params.temperature, 1e30), min(params.top_k, vocab_size)
    return _ROW.pack(temperature, params.min_p, top_k, params.top_p, key, count, 0)


def sampling_table(chunks: list[Chunk], padded_to: int = 0) -> np.ndarray:
    """Build the table with a row for each sampled token. Padding rows are greedy.

    A row's RNG key follows from the seed and the position, so neither the batch nor a preemption
    changes it.
    """
    last = [sequence.sampling_row for sequence, _, _, is_last in chunks if is_last]
    rows = bytearray(b"".join(last).ljust(padded_to * _ROW.size, b"\0"))
    table = np.frombuffer(rows, np.uint32).reshape(-1, 8)
    positions = np.fromiter([end for _, _, end, is_last in chunks if is_last], np.uint32, len(last))
    table[: len(last), _KEY : _KEY + 2] += positions[:, None] * _KEY_STEP
    table[len(last) :, _LOGPROBS] = 2**32 - 1
    return table.view(np.int32)


def masked_tokens(chunks: list[Chunk]) -> np.ndarray:
    """List the [row, token id] pairs that `min_tokens` rules out in this step.

    They repeat up to a power of two, so that CUDA graphs see few shapes.
    """
    sampled = [(sequence, end) for sequence, _, end, is_last in chunks if is_last]
    pairs = [
        (row, token)
        for row, (sequence, end) in enumerate(sampled)
        if end < sequence.min_length
        for token in sequence.stop_tokens
    ]
    return np.resize(np.array(pairs, np.int32), (next_power_of_2(len(pairs)) if pairs else 0, 2))


class Filters(NamedTuple):
    """Which filters any row of a step has. Each takes launches of its own."""

    top_k: bool
    top_p: bool


def filters_in(table: np.ndarray) -> Filters:
    floats = table.view(np.float32)
    is_sampled = floats[:, 0] > 0
    top_k, top_p = table[is_sampled, _TOP_K] > 0, floats[is_sampled, _TOP_P] < 1
    return Filters(bool(top_k.any()), bool(top_p.any()))


def sample_tokens(
    logits: Tensor, penalized: Tensor, table: Tensor, masked: Tensor, filters: Filters
) -> Tensor:
    """Sample from each row of `penalized`, or give `NON_FINITE` if any of the row's `logits` is."""
    is_finite = logits.sum(1, dtype=torch.float32).isfinite()
    if len(masked):
        rows, tokens = masked.long().unbind(1)
        flat = penalized.flatten().index_fill(0, rows * logits.shape[1] + tokens, -torch.inf)
        penalized = flat.view(logits.shape)
    floats = table.view(torch.float32)
    sampled = sample(
        penalized, temperature=floats[:, 0], min_p=floats[:, 1], keys=table[:, _KEY : _KEY + 2],
        top_k=table[:, _TOP_K] if filters.top_k else None,
        top_p=floats[:, _TOP_P] if filters.top_p else None,
    )  # fmt: skip
    return sampled.masked_fill(~is_finite, NON_FINITE)


def logprob_requests(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that ask for logprobs, and for how many of the top tokens each asks."""
    (rows,) = (table[:, _LOGPROBS] >= 0).nonzero()
    return rows, table[rows, _LOGPROBS]


def top_logprobs(logits: Tensor, tokens: Tensor, count: int) -> list[Tensor]:
    """Return each sampled token's logprob and rank, and the top `count` logprobs and their ids."""
    logprobs = logits.float().log_softmax(-1)
    own = logprobs.gather(1, tokens[:, None].long().clamp(min=0))
    values, ids = logprobs.topk(count)
    return [own[:, 0], (logprobs > own).sum(-1, dtype=torch.int32) + 1, values, ids.int()]


def logprob_entry(
    token: int, count: int, own: float, rank: int, values: list[float], ids: list[int]
) -> dict[int, Logprob]:
    """Turn a row of `top_logprobs` into the entries for its token and the top `count`."""
    return {token: Logprob(own, rank)} | {ids[i]: Logprob(values[i], i + 1) for i in range(count)}
