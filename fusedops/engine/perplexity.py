"""Scores a text under a model, through the ops that it generates with."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from fusedops.engine.corpus import batch_of, check_token_ids
from fusedops.engine.model.decoder import Decoder
from fusedops.engine.running.kv_cache import allocate_cache
from fusedops.engine.scheduling.layout import group_layers


@torch.inference_mode()
def window_losses(model: Decoder, windows: list[list[int]]) -> Iterator[float]:
    """Yield each window's mean loss in nats, over every token but its first."""
    check_token_ids(windows, model.config.vocab_size)
    one_group = group_layers([None] * len(model.layers), page_size=len(windows[0]))
    cache = allocate_cache(model, one_group, 1, model.dtype)
    for number, window in enumerate(windows, 1):
        batch = batch_of([window], model.device)
        logits = model([batch], cache)
        loss = F.cross_entropy(logits[:-1].float(), batch.token_ids[1:].long()).item()
        if not math.isfinite(loss):
            raise FloatingPointError(f"in window {number}, {model.describe_non_finite()}")
        yield loss
