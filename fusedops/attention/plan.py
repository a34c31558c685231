"""`AttentionPlan`: a schedule in fixed buffers, so that a CUDA graph can replay it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops.attention import planner
from fusedops.attention.call import AttentionCall
from fusedops.attention.checks import check_boundaries, check_head_sizes, check_indices, key_reach
from fusedops.runtime.checks import check_range, check_types, check_values_in_range, host_values
from fusedops.runtime.devices import facts_of
from fusedops.runtime.pytrees import register_pytree

PLAN_SCHEMA = "Tensor plan, Tensor workers, Tensor items, Tensor tokens, Tensor merges, int height"
_PLANNED = (
    *("num_q_heads", "num_kv_heads", "head_dim", "page_size"),
    *("causal and window, as a reach of", "a batch of"),
)
_MOST_WORKERS = 4096
_MOST_TOKENS = 2**24


@dataclass(frozen=True, eq=False, repr=False)
class AttentionPlan:
    """How `paged_attention` shares out one step's work. See `plan_attention`."""

    # The tables of a `planner.Schedule`, with room to grow.
    _summary: Tensor
    _workers: Tensor
    _items: Tensor
    _tokens: Tensor
    _merges: Tensor
    _q_heads: int
    _kv_heads: int
    _head_dim: int
    _page_size: int
    _left: int
    _right: int
    _height: int

    @property
    def work(self) -> list[int]:
        """Each worker's cost: one for every item that it starts, and one for every 64 keys."""
        return planner.work_of(host_values(self._workers), host_values(self._items))

    def update(self, page_table: Tensor, cu_seqlens_q: Tensor, seqlens_k: Tensor) -> None:
        """Plan another step in place, with as many sequences and within ``max_tokens``."""
        check_indices("page_table", page_table, B=len(self._summary) - 1, max_pages=None)
        table, starts, lengths = _on_host(page_table, cu_seqlens_q, seqlens_k, self._page_size)
        problem = planner.Problem(
            self._q_heads // self._kv_heads,
            self._kv_heads,
            self._page_size,
            self._left,
            self._right,
            len(self._workers) - 3,
            len(self._tokens) // 2,
        )
        _check_room(starts, problem.max_tokens)
        groups = planner.find_groups(problem, table, starts, lengths)
        self._fill(planner.make_schedule(problem, starts, lengths, groups, self._height))

    def _fill(self, schedule: planner.Schedule) -> None:
        with torch.inference_mode():
            for buffer, table in zip(self._buffers, schedule, strict=True):
                source = torch.from_numpy(table.astype(np.int32, copy=False))
                # From pinned memory the copy is queued, and the host doesn't wait for it.
                source = source.pin_memory() if buffer.is_cuda else source
                buffer[: len(table)].copy_(source, non_blocking=buffer.is_cuda)

    @property
    def _buffers(self) -> tuple[Tensor, ...]:
        return self._summary, self._workers, self._items, self._tokens, self._merges


register_pytree(
    AttentionPlan,
    constants=("_q_heads", "_kv_heads", "_head_dim", "_page_size", "_left", "_right", "_height"),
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
    """Balance a step's attention over the GPU, and read shared leading pages once.

    A plan serves every layer with the same heads, ``causal`` and ``window``. Making one reads the
    three tensors on the host, so pass CPU tensors and a ``device`` to avoid a sync.

    Args:
        page_table, cu_seqlens_q, seqlens_k: as for `paged_attention`.
        num_q_heads: at most 128 times ``num_kv_heads``.
        max_tokens: the most query tokens that `AttentionPlan.update` may bring; this step's by
            default, and at most 2 ** 24.
        num_workers: programs to share the work, up to 4,096; by default what fills the GPU.
        device: where the plan will be used; ``page_table``'s by default.
    """
    sizes = {"num_q_heads": num_q_heads, "num_kv_heads": num_kv_heads, "page_size": page_size}
    counts = {"max_tokens": max_tokens, "num_workers": num_workers}
    check_types(dict.fromkeys(sizes | counts, "Optional[int]"), [*(sizes | counts).values()])
    check_head_sizes(num_q_heads, num_kv_heads, head_dim, head_dim)
    group = num_q_heads // num_kv_heads
    check_range("num_q_heads / num_kv_heads", group, 1, 128)
    check_range("page_size", page_size, 1)
    table, starts, lengths = _on_host(page_table, cu_seqlens_q, seqlens_k, page_size)
    max_tokens = int(starts[-1]) if max_tokens is None else max_tokens
    check_range("max_tokens", max_tokens, 0, _MOST_TOKENS)
    _check_room(starts, max_tokens)
    device = page_table.device if device is None else torch.device(device)

    if num_workers is not None:
        check_range("num_workers", num_workers, 1, _MOST_WORKERS)
    draft = draft_plan(
        table, starts, lengths, num_q_heads, num_kv_heads, head_dim, page_size,
        key_reach(causal, window), max_tokens, facts_of(device).num_sms, num_workers,
    )  # fmt: skip
    plan = draft.over(torch.empty(s, dtype=torch.int32, device=device) for s in draft.shapes)
    plan._fill(draft.tables)
    return plan


class PlanDraft(NamedTuple):
    """A plan on the host, for the engine to send together with the rest of a step."""

    tables: planner.Schedule
    shapes: list[tuple[int, ...]]  # of buffers that any step of this size fits in
    constants: tuple[int, ...]

    def over(self, buffers: Iterable[Tensor]) -> AttentionPlan:
        """Each buffer begins with its table."""
        fields: list[Any] = [*buffers, *self.constants]
        return AttentionPlan(*fields)


def draft_plan(
    table: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    reach: tuple[int, int],
    max_tokens: int,
    num_sms: int,
    num_workers: int | None = None,
) -> PlanDraft:
    """It checks nothing. `starts` and `lengths` are int64, and `reach` is a window."""
    group = num_q_heads // num_kv_heads
    problem = planner.Problem(group, num_kv_heads, page_size, *reach, 0, max_tokens)
    groups = planner.find_groups(problem, table, starts, lengths)
    height = planner.tile_height(problem, starts, lengths, groups)
    # Two programs of the shorter tiles fit on an SM.
    num_workers = num_workers or num_sms * (1 if height == 128 else 2)

    batch, tile_tokens = len(lengths), height // group
    shared = planner.most_shared_tokens(batch, max_tokens) if reach[0] < 0 else 0
    most_tiles = (max_tokens + shared) // tile_tokens + batch + batch // 2
    most_merges = min(num_kv_heads * max_tokens, num_kv_heads * shared + num_workers * tile_tokens)
    shapes: list[tuple[int, ...]] = [
        (batch + 1, 4),
        (num_workers + 3,),
        (num_kv_heads * most_tiles + num_workers, 8),
        (2 * max_tokens, 4),
        (most_merges, 8),
    ]
    problem = problem._replace(workers=num_workers)
    return PlanDraft(
        planner.make_schedule(problem, starts, lengths, groups, height),
        shapes,
        (num_q_heads, num_kv_heads, head_dim, page_size, *reach, height),
    )


def plan_arguments(plan: AttentionPlan, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What `PLAN_SCHEMA` takes, if the plan fits the call's shapes and options."""
    if not isinstance(plan, AttentionPlan):
        raise TypeError(f"plan is a {type(plan).__name__}, expected an AttentionPlan")
    q, k, (left, right, batch_invariant) = args[0], args[1], args[-3:]
    if batch_invariant:
        raise ValueError("plan splits keys according to the batch, so batch_invariant refuses it")
    q_shape, k_shape = q.shape, k.shape
    if len(q_shape) == 3 and len(k_shape) == 4:  # else the op names the shape that is wrong
        planned = (
            plan._q_heads, plan._kv_heads, plan._head_dim, plan._page_size,
            (plan._left, plan._right), plan._summary.shape[0] - 1,
        )  # fmt: skip
        batch = args[7].shape[0] - 1
        actual = q_shape[1], k_shape[2], q_shape[2], k_shape[1], (left, right), batch
        if planned != actual:
            name, made, given = next(
                x for x in zip(_PLANNED, planned, actual, strict=True) if x[1] != x[2]
            )
            raise ValueError(f"plan was made for {name} {made}, and this call has {given}")
    return plan._summary, plan._workers, plan._items, plan._tokens, plan._merges, plan._height


def check_plan_values(call: AttentionCall, summary: Tensor) -> None:
    assert call.page_table is not None
    starts, lengths, leaders, shared_keys = host_values(summary).T
    for name, planned, actual in (
        ("cu_seqlens_q", starts, call.cu_seqlens_q),
        ("seqlens_k", lengths[:-1], call.key_lengths),
    ):
        if not np.array_equal(planned, host_values(actual)):
            raise ValueError(f"plan was made for other {name}: call plan.update")
    table = host_values(call.page_table)
    is_shared = np.arange(table.shape[1]) * call.k.shape[1] < shared_keys[:-1, None]
    if (is_shared & (table != table[leaders[:-1]])).any():
        raise ValueError("plan shares pages that this page_table doesn't: call plan.update")


def _on_host(
    page_table: Tensor, cu_seqlens_q: Tensor, seqlens_k: Tensor, page_size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    check_indices("page_table", page_table, B=None, max_pages=None)
    batch, max_pages = page_table.shape
    check_indices("cu_seqlens_q", cu_seqlens_q, B_plus_1=batch + 1)
    check_indices("seqlens_k", seqlens_k, B=batch)
    starts, lengths = (host_values(x).astype(np.int64) for x in (cu_seqlens_q, seqlens_k))
    check_boundaries("cu_seqlens_q", starts, _MOST_TOKENS)
    check_values_in_range("seqlens_k", lengths, 0, min(max_pages * page_size, 2**30))
    return host_values(page_table), starts, lengths


def _check_room(starts: np.ndarray, max_tokens: int) -> None:
    if starts[-1] > max_tokens:
        raise ValueError(
            f"cu_seqlens_q has {starts[-1]} tokens, expected max_tokens={max_tokens} at most"
        )
