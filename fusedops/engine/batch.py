"""A step's chunks, as the arrays that the model reads."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fusedops.attention.ops import AttentionPlan, PlanDraft, draft_plan
from fusedops.engine.config import ModelConfig
from fusedops.engine.scheduler import Chunk
from fusedops.runtime.sizes import next_power_of_2

_LEAST_PADDED_PAGES = 128


class Batch(NamedTuple):
    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T]
    cu_seqlens_q: Tensor  # [B + 1]
    seqlens_k: Tensor  # [B]
    page_table: Tensor  # [B, max_pages]
    logit_rows: Tensor  # the tokens whose logits are wanted
    plans: Mapping[int | None, AttentionPlan]  # one for all the layers of each window


class HostBatch(NamedTuple):
    arrays: list[np.ndarray]
    drafts: dict[int | None, PlanDraft]

    def contents(self) -> Iterator[tuple[np.ndarray, tuple[int, ...]]]:
        """Each array, and the shape of the tensor that begins with it."""
        yield from ((array, array.shape) for array in self.arrays)
        for draft in self.drafts.values():
            yield from zip(draft.tables, draft.shapes, strict=True)

    def over(self, tensors: Iterator[Tensor]) -> Batch:
        """Takes a tensor for each of `contents`."""
        own = list(islice(tensors, len(self.arrays)))
        plans = {
            w: draft.over(islice(tensors, len(draft.shapes))) for w, draft in self.drafts.items()
        }
        return Batch._make((*own, plans))


def describe(
    chunks: list[Chunk], config: ModelConfig, page_size: int, num_sms: int, padded_to: int = 0
) -> HostBatch:
    """`padded_to` is for decode: it gives that many rows, and a table of one of a few widths."""
    sequences, first, end, is_last = zip(*chunks, strict=True)
    count, rows = len(chunks), max(len(chunks), padded_to)
    ends, lengths = np.zeros((2, rows), np.int64)
    ends[:count] = np.fromiter(end, np.int64, count)
    lengths[:count] = ends[:count] - np.fromiter(first, np.int64, count)
    boundaries = np.concatenate([[0], lengths.cumsum()])
    total = int(boundaries[-1])

    pages = [sequence.pages.tobytes() for sequence in sequences]
    width = max(map(len, pages)) // 4
    if padded_to:
        width = max(next_power_of_2(width), _LEAST_PADDED_PAGES)
    row_bytes = 4 * width
    joined = b"".join([each.ljust(row_bytes, b"\0") for each in pages])
    table = np.frombuffer(joined.ljust(rows * row_bytes, b"\0"), np.int32).reshape(rows, width)

    if total == count:
        tokens = [s.tokens[start] for s, start in zip(sequences, first, strict=True)]
    else:
        tokens = [token for s, start, stop, _ in chunks for token in s.tokens[start:stop]]
    token_ids, positions, slots = np.zeros((3, max(total, padded_to)), np.int64)
    owners = np.arange(rows).repeat(lengths)
    token_ids[:total] = np.fromiter(tokens, np.int64, total)
    positions[:total] = np.arange(total) + (ends - boundaries[1:])[owners]
    page, offset = np.divmod(positions[:total], page_size)
    slots[:total], slots[total:] = table[owners, page] * page_size + offset, -1
    logit_rows = np.arange(padded_to) if padded_to else boundaries[1:][list(is_last)] - 1
    arrays = [token_ids, positions, slots, boundaries, ends, table, logit_rows]
    heads = config.num_heads, config.num_kv_heads, config.head_dim
    drafts = {
        window: draft_plan(
            table, boundaries, ends, *heads, page_size,
            (-1 if window is None else window - 1, 0), len(arrays[0]), num_sms,
        )
        for window in dict.fromkeys(config.windows)
    }  # fmt: skip
    return HostBatch(arrays, drafts)
