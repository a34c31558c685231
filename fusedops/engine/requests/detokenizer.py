"""Turns a growing list of tokens into text that only ever grows."""

from collections.abc import Sequence
from typing import Any

_CONTEXT_TOKENS = 4  # enough of the prompt for a tokenizer to place a leading space
_UNFINISHED_CHARACTER = "\ufffd"


class Detokenizer:
    def __init__(self, tokenizer: Any, prompt: list[int], stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        # Tokens decode differently alone, so new ones are decoded after some already read.
        self._read = prompt[-_CONTEXT_TOKENS:]
        self._unread: list[int] = []
        self._text = ""
        self.found_stop = False

    def add(self, token: int) -> None:
        self._unread.append(token)
        # Decoding is slow, so it waits until someone needs the text.
        if self._stops:
            self._advance(is_final=False)

    def settled_text(self) -> str:
        """The text so far, less any end of it that may yet turn out to begin a stop string."""
        if not self._stops:
            self._advance(is_final=False)
        starts = (stop[:size] for stop in self._stops for size in range(1, len(stop)))
        held = max((len(start) for start in starts if self._text.endswith(start)), default=0)
        return self._text[: len(self._text) - held]

    def final_text(self) -> str:
        if not self.found_stop:
            self._advance(is_final=True)
        return self._text

    def _advance(self, is_final: bool) -> None:
        before = self._decode(self._read)
        after = self._decode(self._read + self._unread)
        if not is_final and (after == before or after.endswith(_UNFINISHED_CHARACTER)):
            return
        if not after.startswith(before):
            # The prompt ended inside a character, which the new tokens complete.
            before = before.rstrip(_UNFINISHED_CHARACTER)
        searched = len(self._text)
        self._text += after[len(before) :]
        self._read, self._unread = self._unread, []
        found = (self._text.find(stop, max(searched - len(stop), 0)) for stop in self._stops)
        if places := [place for place in found if place >= 0]:
            self._text, self.found_stop = self._text[: min(places)], True

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
