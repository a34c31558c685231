"""Turns a text into windows of tokens, for calibrating and for scoring."""

from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING

import torch

from fusedops.engine.model.batch import Batch, Expansion

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# Tokenizing takes over 100 bytes of memory for each token, so a text goes a block at a time.
BLOCK_CHARACTERS = 2**14
# Context on both sides of a block, so that its tokens are those of the whole text.
_MARGIN = 2**9


def windows_of(
    text: str, tokenizer: "TokenizersBackend | None", size: int, start: int = 0
) -> Iterator[list[int]]:
    """Yield whole windows side by side from character `start`, tokenizing only as they are taken.

    A text shorter than one window is its own window.
    """
    if tokenizer is None:
        raise ValueError("the model has no tokenizer, so it can't read text")
    starts = range(start, len(text), BLOCK_CHARACTERS)
    tokens = chain.from_iterable(_block_tokens(text, tokenizer, each) for each in starts)
    yield list(islice(tokens, size))
    while len(window := list(islice(tokens, size))) == size:
        yield window


def _block_tokens(text: str, tokenizer: "TokenizersBackend", start: int) -> list[int]:
    """Return the tokens that begin in one block, with BOS and EOS only at the text's ends."""
    origin, end = max(start - _MARGIN, 0), start + BLOCK_CHARACTERS
    # The text is the user's: something in it that looks like a special token is only text.
    encoded = tokenizer(
        text[origin : end + _MARGIN], split_special_tokens=True, verbose=False,
        return_offsets_mapping=True, return_special_tokens_mask=True,
    )  # fmt: skip
    is_added, is_last = encoded["special_tokens_mask"], end >= len(text)
    num_leading = len(list(takewhile(bool, is_added)))
    tokens = []
    for index, (token, (offset, _)) in enumerate(
        zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ):
        if is_added[index]:
            belongs = start == 0 if index < num_leading else is_last
        else:
            belongs = start <= origin + offset and (origin + offset < end or is_last)
        if belongs:
            tokens.append(token)
    return tokens


def check_token_ids(windows: list[list[int]], vocab_size: int) -> None:
    """Refuse tokens that the tokenizer has and the model's embedding lacks."""
    if (largest := max(map(max, windows))) >= vocab_size:
        raise ValueError(
            f"the tokenizer gives token id {largest}, and the model has only {vocab_size} tokens"
        )


def batch_of(windows: list[list[int]], device: torch.device) -> Batch:
    """Build a batch of equally long windows, on one page each, with logits for every token."""
    count, size = len(windows), len(windows[0])
    slots = torch.arange(count * size, dtype=torch.int32, device=device)
    indices = torch.arange(count + 1, dtype=torch.int32, device=device)
    return Batch(
        token_ids=torch.tensor(windows, dtype=torch.int32, device=device).flatten(),
        positions=slots % size,
        cu_seqlens_q=indices * size,
        seqlens_k=torch.full_like(indices[1:], size),
        logit_rows=slots,
        slots=[slots],
        page_tables=[indices[:-1, None]],
        plans={},
        expansion=Expansion(slots, indices * size, slots[:0], torch.zeros_like(indices)),
    )
