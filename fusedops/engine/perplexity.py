"""Scores a text under a model, through the ops that it generates with."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.engine.corpus import batch_of, check_token_ids
from fusedops.engine.model.decoder import Decoder
from fusedops.engine.running.kv_cache import allocate_cache
from fusedops.engine.scheduling.layout import group_layers
from fusedops.loss.ops import linear_logprobs

_QUANTIZED_ROWS = 256  # whose logits exist at once


@torch.inference_mode()
def window_losses(model: Decoder, windows: list[list[int]]) -> Iterator[float]:
    """Yield each window's mean loss in nats, over every token but its first."""
    check_token_ids(windows, model.config.vocab_size)
    one_group = group_layers([None] * len(model.paged_blocks), page_size=len(windows[0]))
    cache = allocate_cache(model, one_group, 1, model.dtype)
    head = model.lm_head.float_weight()
    for number, window in enumerate(windows, 1):
        batch = batch_of([window], model.device)
        hidden = model.hidden_states([batch], cache)[:-1]
        loss = -_logprobs(model, head, hidden, batch.token_ids[1:]).mean().item()
        if not math.isfinite(loss):
            raise FloatingPointError(f"in window {number}, {model.describe_non_finite()}")
        yield loss


def _logprobs(model: Decoder, head: Tensor | None, hidden: Tensor, targets: Tensor) -> Tensor:
    if head is None:  # a quantized head's error is a part of what is measured
        pieces = zip(
            *(each.split(_QUANTIZED_ROWS) for each in (hidden, targets.long())), strict=True
        )
        losses = [
            F.cross_entropy(model.logits(rows, in_fp32=True), own_targets, reduction="none")
            for rows, own_targets in pieces
        ]
        return -torch.cat(losses)
    # The model scales its logits before the softcap, and the op after it.
    scale, softcap = model.config.logit_scale, model.config.logit_softcap
    softcap = None if softcap is None else softcap / scale
    return linear_logprobs(hidden, head, targets, temperature=1 / scale, softcap=softcap)
