"""A text as windows of tokens, for calibrating and for scoring."""

from typing import Any

import torch

from fusedops.engine.model.batch import Batch


def windows_of(text: str, tokenizer: Any | None, size: int) -> list[list[int]]:
    """Whole windows, side by side. A text shorter than one is its own window."""
    if tokenizer is None:
        raise ValueError("the model has no tokenizer, so it can't read text")
    # The text is the user's: something in it that looks like a special token is only text.
    tokens = tokenizer.encode(text, split_special_tokens=True, verbose=False)
    starts = range(0, max(len(tokens) - size, 0) + 1, size)
    return [tokens[start : start + size] for start in starts]


def batch_of(windows: list[list[int]], device: torch.device) -> Batch:
    """Windows of one length, on a page each, with logits for every token."""
    count, size = len(windows), len(windows[0])
    slots = torch.arange(count * size, dtype=torch.int32, device=device)
    ends = torch.arange(count + 1, dtype=torch.int32, device=device)
    token_ids = torch.tensor(windows, dtype=torch.int32, device=device).flatten()
    lengths = torch.full_like(ends[1:], size)
    return Batch(token_ids, slots % size, slots, ends * size, lengths, ends[:-1, None], slots, {})
