"""Builds the model's input arrays and attention plans from a step's chunks."""

from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fusedops.attention.ops import PlanDraft, draft_plan
from fusedops.engine.model.batch import MAX_EXPANDED_KEYS, Batch, Expansion, PlanKey, StateBatch
from fusedops.engine.scheduling.scheduler import Chunk, Sequence
from fusedops.engine.scheduling.states import NO_SLOT
from fusedops.runtime.sizes import next_power_of_2

_MIN_PADDED_PAGES = 128
# With DeepSeek-V3's sizes, expanding one cached key costs what whole heads save on 171 pairs of a
# query and a key: C (nope + v) / (2 C - nope - v).
_PAIRS_PER_EXPANDED_KEY = 171
_MIN_EXPANDED_QUERIES = 64  # fewer don't pay for the extra launches


class HostBatch(NamedTuple):
    """A `Batch` as numpy arrays, before it is copied to the device."""

    arrays: list[np.ndarray]
    slots: list[np.ndarray]
    page_tables: list[np.ndarray]
    expansion: list[np.ndarray]  # empty if there is none
    states: list[np.ndarray]  # likewise
    drafts: dict[PlanKey, PlanDraft]

    def contents(self) -> Iterator[tuple[np.ndarray, tuple[int, ...]]]:
        """Yield each array, and the shape of the tensor that begins with it."""
        for array in chain(self.arrays, self.slots, self.page_tables, self.expansion, self.states):
            yield array, array.shape
        for draft in self.drafts.values():
            yield from zip(draft.tables, draft.shapes, strict=True)

    def on_device(self, tensors: Iterator[Tensor]) -> Batch:
        """Build the `Batch`, taking one device tensor for each item of `contents`."""
        groups = self.arrays, self.slots, self.page_tables, self.expansion, self.states
        own, slots, tables, expansion, states = (
            list(islice(tensors, len(each))) for each in groups
        )
        plans = {
            key: draft.over(islice(tensors, len(draft.shapes)))
            for key, draft in self.drafts.items()
        }
        extras = (
            Expansion(*expansion) if expansion else None,
            StateBatch(*states) if states else None,
        )
        return Batch._make((*own, slots, tables, plans, *extras))


def build_host_batch(
    chunks: list[Chunk],
    plan_keys: Collection[PlanKey],
    page_size: int,
    num_sms: int,
    padded_to: int = 0,
) -> HostBatch:
    """Describe the chunks. For a CUDA graph, `padded_to` fixes the rows and buckets the table."""
    sequences, first, end, is_last = zip(*chunks, strict=True)
    count, rows = len(chunks), max(len(chunks), padded_to)
    ends, lengths = np.zeros((2, rows), np.int64)
    ends[:count] = np.fromiter(end, np.int64, count)
    lengths[:count] = ends[:count] - np.fromiter(first, np.int64, count)
    cu_seqlens = np.concatenate([[0], lengths.cumsum()])
    total = int(cu_seqlens[-1])

    tables = _page_tables(sequences, rows, is_padded=padded_to > 0)
    if total == count:
        tokens = [s.tokens[start] for s, start in zip(sequences, first, strict=True)]
    else:
        tokens = [token for s, start, stop, _ in chunks for token in s.tokens[start:stop]]
    token_ids, positions = np.zeros((2, max(total, padded_to)), np.int64)
    row_of_token = np.arange(rows).repeat(lengths)
    token_ids[:total] = np.fromiter(tokens, np.int64, total)
    positions[:total] = np.arange(total) + (ends - cu_seqlens[1:])[row_of_token]
    page, offset = np.divmod(positions[:total], page_size)
    slots = np.full((len(tables), len(token_ids)), -1)
    slots[:, :total] = tables[:, row_of_token, page] * page_size + offset
    logit_rows = np.arange(padded_to) if padded_to else cu_seqlens[1:][list(is_last)] - 1
    arrays = [token_ids, positions, cu_seqlens, ends, logit_rows]
    expansion = []
    if total > count and any(key.is_latent for key in plan_keys):
        expansion = _expansion(tables[0], lengths, ends, page_size)
    drafts = {
        key: draft_plan(
            tables[key.group], cu_seqlens, ends, key.num_heads, key.num_kv_heads, key.head_dim,
            page_size, key.window or (-1, 0), len(token_ids), num_sms,
        )
        for key in plan_keys if not (key.is_latent and expansion)
    }  # fmt: skip
    states = [] if sequences[0].state_slot == NO_SLOT else _states(sequences, cu_seqlens, padded_to)
    return HostBatch(arrays, list(slots), list(tables), expansion, states, drafts)


def _states(
    sequences: tuple[Sequence, ...], cu_seqlens: np.ndarray, padded_to: int
) -> list[np.ndarray]:
    """The arrays of a `StateBatch`."""
    slots = np.full(len(cu_seqlens) - 1, NO_SLOT)
    slots[: len(sequences)] = [sequence.state_slot for sequence in sequences]
    num_decoding = padded_to or int((np.diff(cu_seqlens) == 1).cumprod().sum())
    prefill_cu_seqlens = cu_seqlens[num_decoding:] - cu_seqlens[num_decoding]
    return [slots[:num_decoding], slots[num_decoding:], prefill_cu_seqlens]


def _expansion(
    page_table: np.ndarray, seqlens_q: np.ndarray, seqlens_k: np.ndarray, page_size: int
) -> list[np.ndarray]:
    """The arrays of an `Expansion`, or none if no sequence gains by one."""
    is_expanded = (seqlens_q >= _MIN_EXPANDED_QUERIES) & (seqlens_k <= MAX_EXPANDED_KEYS)
    # A new token costs one up-projection either way, so only the cached ones count against it.
    num_cached = seqlens_k - seqlens_q
    num_pairs = seqlens_q * num_cached + seqlens_q * (seqlens_q + 1) // 2
    is_expanded &= num_pairs >= _PAIRS_PER_EXPANDED_KEY * num_cached
    is_expanded &= (seqlens_k * is_expanded).cumsum() <= MAX_EXPANDED_KEYS
    if not is_expanded.any():
        return []
    num_keys = seqlens_k * is_expanded
    cu_seqlens_k = np.append(0, num_keys.cumsum())
    owners = np.arange(len(num_keys)).repeat(num_keys)
    page, offset = np.divmod(np.arange(len(owners)) - cu_seqlens_k[owners], page_size)
    return [
        page_table[owners, page] * page_size + offset,
        cu_seqlens_k,
        np.flatnonzero((~is_expanded).repeat(seqlens_q)),
        np.append(0, (seqlens_q * ~is_expanded).cumsum()),
    ]


def _page_tables(sequences: tuple[Sequence, ...], rows: int, is_padded: bool) -> np.ndarray:
    """[groups, rows, max_pages], padded with page 0."""
    width = max([sequence.pages.length for sequence in sequences])
    if is_padded:
        width = max(next_power_of_2(width), _MIN_PADDED_PAGES)
    row_bytes = 4 * width
    groups = (
        b"".join([table.tobytes().ljust(row_bytes, b"\0") for table in tables])
        for tables in zip(*[sequence.pages.tables for sequence in sequences], strict=True)
    )
    joined = b"".join([group.ljust(rows * row_bytes, b"\0") for group in groups])
    return np.frombuffer(joined, np.int32).reshape(-1, rows, width)
