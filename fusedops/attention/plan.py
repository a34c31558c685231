"""`AttentionPlan`: a schedule in fixed buffers, so that a CUDA graph can replay it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops.attention import planner
from fusedops.attention.call import AttentionCall, PlanTables
from fusedops.attention.checks import (
    MAX_HEAD_DIM,
    MAX_ROPE_DIM,
    check_boundaries,
    check_head_counts,
    check_indices,
    window_bounds,
)
from fusedops.attention.schedule import (
    Entry,
    Item,
    Merge,
    Schedule,
    Summary,
    Totals,
    columns_of,
    count_workers,
    num_columns,
)
from fusedops.runtime.checks import check_range, check_types, check_values_in_range, host_values
from fusedops.runtime.devices import facts_of
from fusedops.runtime.pytrees import register_pytree

_MAX_WORKERS = 4096
_MAX_TOKENS = 2**24


@dataclass(frozen=True, eq=False, repr=False)
class AttentionPlan:
    """How `paged_attention` shares out one step's work. See `plan_attention`."""

    # The tables of a `Schedule`, with room to grow.
    _summary: Tensor
    _workers: Tensor
    _items: Tensor
    _entries: Tensor
    _merges: Tensor
    _q_heads: int
    _kv_heads: int
    _head_dim: int
    _page_size: int
    _window_left: int
    _window_right: int
    _tile_rows: int

    @property
    def work(self) -> list[int]:
        """Each worker's cost: one for every item that it starts, and one for every 64 keys."""
        return planner.work_of(host_values(self._workers), host_values(self._items))

    def update(self, page_table: Tensor, cu_seqlens_q: Tensor, seqlens_k: Tensor) -> None:
        """Plan another step in place, with as many sequences and within ``max_tokens``."""
        check_indices("page_table", page_table, B=len(self._summary) - 1, max_pages=None)
        table, starts, lengths = _on_host(page_table, cu_seqlens_q, seqlens_k, self._page_size)
        problem = planner.Problem(
            gqa_group=self._q_heads // self._kv_heads,
            kv_heads=self._kv_heads,
            page_size=self._page_size,
            window_left=self._window_left,
            window_right=self._window_right,
            num_workers=count_workers(self._workers),
            max_tokens=len(self._entries) // 2,
        )
        _check_room(starts, problem.max_tokens)
        groups = planner.find_groups(problem, table, starts, lengths)
        self._fill(planner.make_schedule(problem, starts, lengths, groups, self._tile_rows))

    def _fill(self, schedule: Schedule) -> None:
        with torch.inference_mode():
            for buffer, table in zip(self._buffers, schedule, strict=True):
                source = torch.from_numpy(table.astype(np.int32, copy=False))
                # From pinned memory the copy is queued, and the host doesn't wait for it.
                source = source.pin_memory() if buffer.is_cuda else source
                buffer[: len(table)].copy_(source, non_blocking=buffer.is_cuda)

    @property
    def _buffers(self) -> tuple[Tensor, ...]:
        return self._summary, self._workers, self._items, self._entries, self._merges


register_pytree(
    AttentionPlan,
    constants=(
        "_q_heads",
        "_kv_heads",
        "_head_dim",
        "_page_size",
        "_window_left",
        "_window_right",
        "_tile_rows",
    ),
)


def plan_attention(
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    causal: bool,
    window: tuple[int, int] | None = None,
    max_tokens: int | None = None,
    num_workers: int | None = None,
    device: torch.device | str | None = None,
) -> AttentionPlan:
    """Balance a step's attention over the GPU with split-KV, and read shared leading pages once.

    A plan serves every layer with the same heads, ``causal`` and ``window``. Making one reads the
    three tensors on the host, so pass CPU tensors and a ``device`` to avoid a sync.

    Args:
        page_table, cu_seqlens_q, seqlens_k: as for `paged_attention`.
        head_dim: D, or C + R for `mla_attention`.
        num_q_heads: at most 128 times ``num_kv_heads``.
        max_tokens: the most query tokens that `AttentionPlan.update` may bring; this step's by
            default, and at most 2 ** 24.
        num_workers: programs to share the work, up to 4,096; by default what fills the GPU.
        device: where the plan will be used; ``page_table``'s by default.
    """
    sizes = {"num_q_heads": num_q_heads, "num_kv_heads": num_kv_heads, "page_size": page_size}
    counts = {"max_tokens": max_tokens, "num_workers": num_workers}
    check_types(dict.fromkeys(sizes | counts, "int?"), [*(sizes | counts).values()])
    check_head_counts(num_q_heads, num_kv_heads)
    check_range("head_dim", head_dim, 1, MAX_HEAD_DIM + MAX_ROPE_DIM)
    group = num_q_heads // num_kv_heads
    check_range("num_q_heads / num_kv_heads", group, 1, 128)
    check_range("page_size", page_size, 1)
    table, starts, lengths = _on_host(page_table, cu_seqlens_q, seqlens_k, page_size)
    max_tokens = int(starts[-1]) if max_tokens is None else max_tokens
    check_range("max_tokens", max_tokens, 0, _MAX_TOKENS)
    _check_room(starts, max_tokens)
    device = page_table.device if device is None else torch.device(device)

    if num_workers is not None:
        check_range("num_workers", num_workers, 1, _MAX_WORKERS)
    draft = draft_plan(
        table, starts, lengths, num_q_heads, num_kv_heads, head_dim, page_size,
        window_bounds(causal, window), max_tokens, facts_of(device).num_sms, num_workers,
    )  # fmt: skip
    plan = draft.over(torch.empty(s, dtype=torch.int32, device=device) for s in draft.shapes)
    plan._fill(draft.tables)
    return plan


class PlanDraft(NamedTuple):
    """A plan on the host, for the engine to send together with the rest of a step."""

    tables: Schedule
    shapes: list[tuple[int, ...]]  # of buffers that any step of this size fits in
    constants: tuple[int, ...]

    def over(self, buffers: Iterable[Tensor]) -> AttentionPlan:
        """The plan that lives in these buffers, each of which begins with its table."""
        fields: list[Any] = [*buffers, *self.constants]
        return AttentionPlan(*fields)


def draft_plan(
    page_table: np.ndarray,
    cu_seqlens_q: np.ndarray,
    seqlens_k: np.ndarray,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    window: tuple[int, int],
    max_tokens: int,
    num_sms: int,
    num_workers: int | None = None,
) -> PlanDraft:
    """Plan a step on the host, with no checks. The lengths are int64."""
    gqa_group = num_q_heads // num_kv_heads
    problem = planner.Problem(gqa_group, num_kv_heads, page_size, *window, 0, max_tokens)
    groups = planner.find_groups(problem, page_table, cu_seqlens_q, seqlens_k)
    tile_rows = planner.choose_tile_rows(problem, cu_seqlens_q, seqlens_k, groups)
    # Two programs of the shorter tiles fit on an SM.
    num_workers = num_workers or num_sms * (1 if tile_rows == 128 else 2)
    problem = problem._replace(num_workers=num_workers)

    batch, tile_tokens = len(seqlens_k), tile_rows // gqa_group
    shared = planner.max_shared_tokens(batch, max_tokens) if problem.window_left < 0 else 0
    max_tiles = (max_tokens + shared) // tile_tokens + batch + batch // 2
    max_merges = min(num_kv_heads * max_tokens, num_kv_heads * shared + num_workers * tile_tokens)
    shapes: list[tuple[int, ...]] = [
        (batch + 1, num_columns(Summary)),
        (num_workers + num_columns(Totals),),
        (num_kv_heads * max_tiles + num_workers, num_columns(Item)),
        (2 * max_tokens, num_columns(Entry)),
        (max_merges, num_columns(Merge)),
    ]
    return PlanDraft(
        planner.make_schedule(problem, cu_seqlens_q, seqlens_k, groups, tile_rows),
        shapes,
        (num_q_heads, num_kv_heads, head_dim, page_size, *window, tile_rows),
    )


def tables_for_call(plan: AttentionPlan, call: AttentionCall, rope_dim: int = 0) -> PlanTables:
    """A plan's tensors, after checking that it fits the call's shapes and options."""
    if not isinstance(plan, AttentionPlan):
        raise TypeError(f"plan is a {type(plan).__name__}, expected an AttentionPlan")
    if call.batch_invariant:
        raise ValueError("plan splits keys according to the batch, so batch_invariant refuses it")
    q_shape, k_shape = call.q.shape, call.k.shape
    if len(q_shape) == 3 and len(k_shape) == 4:  # else the op names the shape that is wrong
        window = call.window_left, call.window_right
        head_dim = q_shape[2] + (0 if plan._head_dim == q_shape[2] else rope_dim)  # MLA takes both
        for name, planned, given in (
            ("num_q_heads", plan._q_heads, q_shape[1]),
            ("num_kv_heads", plan._kv_heads, k_shape[2]),
            ("head_dim", plan._head_dim, head_dim),
            ("page_size", plan._page_size, k_shape[1]),
            ("causal and window, as a window of", (plan._window_left, plan._window_right), window),
            ("a batch of", plan._summary.shape[0] - 1, call.batch),
        ):
            if planned != given:
                raise ValueError(f"plan was made for {name} {planned}, and this call has {given}")
    return PlanTables(
        plan._summary, plan._workers, plan._items, plan._entries, plan._merges, plan._tile_rows
    )


def check_plan_values(call: AttentionCall, plan: PlanTables) -> None:
    assert call.page_table is not None
    summary = columns_of(host_values(plan.summary), Summary)
    for name, planned, actual in (
        ("cu_seqlens_q", summary.cu_seqlens_q, call.cu_seqlens_q),
        ("seqlens_k", summary.seqlens_k[:-1], call.key_lengths),
    ):
        if not np.array_equal(planned, host_values(actual)):
            raise ValueError(f"plan was made for other {name}: call plan.update")
    table = host_values(call.page_table)
    is_shared = np.arange(table.shape[1]) * call.k.shape[1] < summary.prefix_keys[:-1, None]
    if (is_shared & (table != table[summary.prefix_owner[:-1]])).any():
        raise ValueError("plan shares pages that this page_table doesn't: call plan.update")


def _on_host(
    page_table: Tensor, cu_seqlens_q: Tensor, seqlens_k: Tensor, page_size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    check_indices("page_table", page_table, B=None, max_pages=None)
    batch, max_pages = page_table.shape
    check_indices("cu_seqlens_q", cu_seqlens_q, B_plus_1=batch + 1)
    check_indices("seqlens_k", seqlens_k, B=batch)
    starts, lengths = (host_values(x).astype(np.int64) for x in (cu_seqlens_q, seqlens_k))
    check_boundaries("cu_seqlens_q", starts, _MAX_TOKENS)
    check_values_in_range("seqlens_k", lengths, 0, min(max_pages * page_size, 2**30))
    return host_values(page_table), starts, lengths


def _check_room(starts: np.ndarray, max_tokens: int) -> None:
    if starts[-1] > max_tokens:
        raise ValueError(
            f"cu_seqlens_q has {starts[-1]} tokens, expected max_tokens={max_tokens} at most"
        )
