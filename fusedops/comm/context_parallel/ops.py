"""`packed_attention` over a batch whose tokens are split between the ranks of a process group."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fusedops.attention.checks import check_boundaries, check_heads, check_indices, window_bounds
from fusedops.attention.ops import merge_attention, packed_attention
from fusedops.comm.context_parallel.exchange import check_ranks_agree, exchange
from fusedops.comm.context_parallel.plan import Keys, Plan, plan_for
from fusedops.comm.context_parallel.schedule import Batch
from fusedops.runtime.checks import check_range, check_types
from fusedops.runtime.precision import autocast


class Options(NamedTuple):
    """The keywords of `packed_attention`."""

    causal: bool
    scale: float | None = None
    window: tuple[int, int] | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    batch_invariant: bool = False
    return_lse: bool = False


# fmt: off
@overload
def context_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, group: Any = ..., *,
    causal: bool, scale: float | None = ..., window: tuple[int, int] | None = ...,
    softcap: float | None = ..., sinks: Tensor | None = ..., alibi_slopes: Tensor | None = ...,
    batch_invariant: bool = ..., return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def context_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, group: Any = ..., *,
    causal: bool, scale: float | None = ..., window: tuple[int, int] | None = ...,
    softcap: float | None = ..., sinks: Tensor | None = ..., alibi_slopes: Tensor | None = ...,
    batch_invariant: bool = ..., return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
# fmt: on
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    group: Any = None,
    *,
    causal: bool,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's slice of `packed_attention`, with the work shared evenly between the ranks.

    Rank r holds the r-th of W equal, contiguous slices of the packed tokens. Every rank must make
    the same call, and run its backward. The keywords are those of `packed_attention`.

    Args:
        q: [T / W, Hq, D].
        k: [T / W, Hkv, D].
        v: [T / W, Hkv, Dv].
        cu_seqlens: [B + 1], for the whole batch and on any device. Tokens past its end are padding.
        group: a ``torch.distributed`` process group; the default group if None.
        sinks: the same on every rank. Like any weight's, its gradient is the sum of the ranks'.
        batch_invariant: also keeps each sequence on one rank, so the work may be uneven.

    Returns:
        [T / W, Hq, Dv], or that and ``lse``.
    """
    options = Options(
        causal, scale, window, softcap, sinks, alibi_slopes, batch_invariant, return_lse
    )
    return outside_graphs(_checked)(q, k, v, cu_seqlens, group, options)


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a function from `torch.compile`: the schedule is computed on the host, for each batch.

    As a decorator, `torch.compiler.disable` would import the compiler together with fusedops.
    """
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def place_in(group: Any) -> tuple[int, int]:
    """This process's rank, and the number of ranks. With no process group, it is alone."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not a member of group")
    return dist.get_rank(group), dist.get_world_size(group)


def _checked(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, group: Any, options: Options
) -> Any:
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens": cu_seqlens}
    check_types(dict.fromkeys(tensors, "Tensor"), tuple(tensors.values()))
    (_, num_ranks), bounds = place_in(group), cu_seqlens.tolist()
    if num_ranks > 1:
        # First, so that the checks below raise on every rank or on none.
        facts: dict[str, object] = {
            f"the shape, dtype or requires_grad of {name}": _describe(autocast(tensors[name]))
            for name in "qkv"
        }
        facts["cu_seqlens, which describes the whole batch"] = bounds
        facts |= {name: _describe(value) for name, value in options._asdict().items()}
        check_ranks_agree(group, q.device, facts)
    check_heads("q", q, T=None, Hq=None, D=None)
    check_heads("k", k, T=len(q), Hkv=None, D=None)
    check_heads("v", v, T=len(q), Hkv=None, Dv=None)
    check_indices("cu_seqlens", cu_seqlens, B_plus_1=None)
    check_range("cu_seqlens's length", len(bounds), 1)
    check_boundaries("cu_seqlens", np.array(bounds), num_ranks * len(q))
    if options.alibi_slopes is not None and options.alibi_slopes.ndim == 2:
        check_heads("alibi_slopes", options.alibi_slopes, B=len(bounds) - 1, Hq=q.shape[1])
    return attend_across_ranks(q, k, v, tuple(bounds), group, options)


def _describe(value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    return value.shape, value.dtype, value.requires_grad and torch.is_grad_enabled()


def attend_across_ranks(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: tuple[int, ...], group: Any, options: Options
) -> Any:
    """`context_parallel_attention` for checked arguments. It never waits for the GPU's results."""
    rank, num_ranks = place_in(group)
    left, right = window_bounds(options.causal, options.window)
    batch = Batch(cu_seqlens, len(q), num_ranks, left, right, options.batch_invariant)
    # `packed_attention` puts the last query at the last key. That suits a part of a sequence only
    # if no later key is visible, or if positions don't matter.
    needs_positions = left >= 0 or right >= 0 or options.alibi_slopes is not None
    cuts_sequences = num_ranks > 1 and not options.batch_invariant
    plan = plan_for(batch, right != 0 and needs_positions and cuts_sequences, rank, q.device)
    if options.alibi_slopes is not None and options.alibi_slopes.ndim == 2:
        options = options._replace(alibi_slopes=options.alibi_slopes[plan.sequences])

    q, k, v = autocast(q), autocast(k), autocast(v)
    sent = plan.queries_out.of(q), plan.keys_out.of(k), plan.keys_out.of(v)
    q, k, v = exchange(group, [plan.queries, plan.keys, plan.keys], *sent)
    if plan.later_keys is None:
        results = _attend(q, k, v, plan, plan.earlier_keys, options)
    else:
        results = _attend_both_ways(q, k, v, plan, plan.later_keys, options, left, right)
    wanted = results[: 1 + options.return_lse]
    returned = exchange(group, [plan.queries.reverse()] * len(wanted), *wanted)
    out, *lse = map(plan.results_in.of, returned)
    return (out, *lse) if lse else out


def _attend(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, keys: Keys, options: Options
) -> tuple[Tensor, Tensor]:
    keywords = options._asdict()
    del keywords["return_lse"]
    k, v = keys.rows.of(k), keys.rows.of(v)
    return packed_attention(
        q, k, v, plan.cu_seqlens_q, keys.cu_seqlens, return_lse=True, **keywords
    )


def _attend_both_ways(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    later_keys: Keys,
    options: Options,
    left: int,
    right: int,
) -> tuple[Tensor, Tensor]:
    """Causal attention, merged with causal attention over the later keys in reverse order."""
    backwards = options._replace(causal=True, window=(left, 0))
    earlier = _attend(q, k, v, plan, plan.earlier_keys, backwards)
    # Here each query stands at the key after its own, so every distance is one too small.
    forwards = options._replace(causal=True, window=(max(right - 1, -1), 0), sinks=None)
    reverse = plan.reversed_queries.of
    out, lse = _attend(reverse(q), k, v, plan, later_keys, forwards)
    if (slopes := options.alibi_slopes) is not None:
        if slopes.ndim == 2:
            rows = torch.arange(len(q), device=q.device, dtype=torch.int32)
            tasks = torch.bucketize(rows, plan.cu_seqlens_q[1:], right=True)
            slopes = torch.cat([slopes, slopes.new_zeros(1, q.shape[1])])[tasks]
        lse = lse - slopes.float()
    return merge_attention(*earlier, reverse(out), reverse(lse))
