"""A text file, and its windows of tokens for calibrating and for scoring."""

from pathlib import Path
from typing import Any

import torch

from fusedops.engine.batch import Batch

MAX_BYTES = 64 * 2**20


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB: pass a part of it")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8"
        ) from None
    if not text.strip() or "\0" in text:
        raise ValueError(f"{path} holds no UTF-8 text")
    return text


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
