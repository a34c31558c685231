"""The reference's fast path for long prompts on CPU: torch's own FlashAttention kernel.

Writing out the scores of a long prompt takes about ten times as long.
"""

import torch
from torch import Tensor

from fusedops.attention.call import AttentionCall, MergeParts
from fusedops.runtime import compat

QUERY_BLOCK = 1024
_MIN_QUERIES = 128


def supports(call: AttentionCall, seqlen_q: int, seqlen_k: int) -> bool:
    """Whether a sequence can take this path. Each query must see a key, as it sees its own."""
    extras = call.softcap, call.sinks, call.alibi_slopes, call.k_scale, call.v_scale
    is_plain = all(extra is None for extra in extras) and call.softmax_scale > 0
    is_square = call.q.shape[-1] == call.v.shape[-1]
    return call.q.is_cpu and is_plain and is_square and _MIN_QUERIES <= seqlen_q <= seqlen_k


def attend(
    call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, diagonal: int
) -> tuple[Tensor, Tensor] | MergeParts:
    """Attention of q [M, Hq, D] over k and v [Hkv, N, D], whole or in two parts to merge.

    `diagonal` is the index of the first query's own key.
    """
    # For GQA, the KV heads stand for the batch, and each one's group for the heads.
    q = q.transpose(0, 1).unflatten(0, (len(k), -1)).contiguous()
    k, v = (x.to(q.dtype).contiguous()[:, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))

    def over(
        keys: slice, mask: Tensor | None = None, causal: bool = False
    ) -> tuple[Tensor, Tensor]:
        out, lse = compat.cpu_flash_attention(
            q, k[:, :, keys], v[:, :, keys], mask, causal, call.softmax_scale
        )
        return out.flatten(0, 1).transpose(0, 1), lse.flatten(0, 1).T

    if call.window_left >= 0 or call.window_right > 0:
        hidden = q.new_full((q.shape[2], k.shape[2]), -torch.inf)
        mask = torch.zeros_like(hidden)
        if call.window_left >= 0:
            mask += hidden.tril(diagonal - call.window_left - 1)
        if call.window_right >= 0:
            mask += hidden.triu(diagonal + call.window_right + 1)
        return over(slice(None), mask)
    if call.window_right < 0 or diagonal == 0:
        return over(slice(None), causal=call.window_right == 0)
    # torch aligns its causal mask top-left, so the earlier keys go apart.
    return MergeParts(*over(slice(diagonal)), *over(slice(diagonal, None), causal=True))
