"""How attention, its merge and RoPE may be sharded, for DTensor."""

from collections.abc import Iterator

from torch import Tensor

from fusedops.attention.call import AttentionCall, MergeParts, RopeTables
from fusedops.runtime.sharding import Placement, Sharding

_TOKENS, _HEADS = 0, 1


def attention(mesh_size: int, call: AttentionCall) -> Iterator[Sharding]:
    # Each rank needs whole GQA groups.
    if call.k.shape[-2] % mesh_size == 0:
        yield Sharding(_by_head(call), [_HEADS, _HEADS])


def attention_backward(
    mesh_size: int,
    call: AttentionCall,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    needs_kv: bool,
) -> Iterator[Sharding]:
    if call.k.shape[-2] % mesh_size == 0:
        args = _by_head(call) | dict.fromkeys(("out", "lse", "grad_out", "grad_lse"), _HEADS)
        kv = args["k"] if needs_kv else None
        yield Sharding(args, [_HEADS, kv, kv, None if call.sinks is None else 0])


def _by_head(call: AttentionCall) -> dict[str, Placement]:
    args: dict[str, Placement] = {"q": _HEADS, "k": call.k.ndim - 2, "v": call.v.ndim - 2}
    for name in ("sinks", "alibi_slopes", "k_scale", "v_scale"):
        per_head = getattr(call, name)
        if per_head is not None and per_head.ndim and per_head.shape[-1] > 1:
            args[name] = per_head.ndim - 1
    return args


def merge(mesh_size: int, parts: MergeParts) -> Iterator[Sharding]:
    for dim in (_TOKENS, _HEADS):
        yield Sharding(dict.fromkeys(MergeParts._fields, dim), [dim, dim])


def merge_backward(
    mesh_size: int, parts: MergeParts, grad_out: Tensor, grad_lse: Tensor
) -> Iterator[Sharding]:
    for dim in (_TOKENS, _HEADS):
        yield Sharding(dict.fromkeys((*MergeParts._fields, "grad_out", "grad_lse"), dim), [dim] * 4)


def rope(
    mesh_size: int, q: Tensor, k: Tensor, tables: RopeTables, interleaved: bool, inverse: bool
) -> Iterator[Sharding]:
    yield Sharding(dict.fromkeys(("q", "k", "positions"), _TOKENS), [_TOKENS, _TOKENS])
    yield Sharding({"q": _HEADS, "k": _HEADS}, [_HEADS, _HEADS])
