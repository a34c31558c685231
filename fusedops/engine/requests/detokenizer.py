"""Turns generated tokens into text that only ever grows."""

from collections.abc import Sequence
from copy import copy
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_REPLACEMENT = "\ufffd"  # what an incomplete or invalid UTF-8 sequence decodes to
_MAX_CHARACTER_TOKENS = 4
_MAX_PENDING = 16  # tokens without text, after which they are taken for invalid bytes


class Vocabulary:
    """What all requests need from the tokenizer to decode."""

    def __init__(self, tokenizer: "TokenizersBackend", vocab_size: int) -> None:
        self.backend = tokenizer.backend_tokenizer
        added = self.backend.get_added_tokens_decoder().items()
        self.special_tokens: dict[int, str] = {
            index: token.content for index, token in added if token.special and index < vocab_size
        }
        plain = filter(self._is_plain, range(self.backend.get_vocab_size()))
        self._any_plain = list(islice(plain, 1))
        self._contexts: dict[int | None, tuple[list[int], int]] = {None: ([], 0)}

    def context_after(self, token: int | None) -> tuple[list[int], int]:
        """Return the token to decode before those that follow `token`, and its text's length.

        Without one, a SentencePiece decoder would drop a leading space. A byte won't do, since one
        invalid byte spoils all the byte tokens next to it.
        """
        if token is not None and token not in self._contexts:
            context = [token] if self._is_plain(token) else self._any_plain
            self._contexts[token] = context, len(self.decode(context))
        return self._contexts[token]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=False)

    def _is_plain(self, token: int) -> bool:
        """Whether a token is whole visible characters, and neither special nor a fallback byte."""
        text = self.decode([token])
        if token in self.special_tokens or not text.strip() or _REPLACEMENT in text:
            return False
        return not self.backend.id_to_token(token).startswith("<0x")


class Detokenizer:
    """Decodes one completion, as the continuation of its prompt.

    Each step decodes only the tokens whose text is not out yet. tokenizers' `DecodeStream` does the
    same, but on invalid bytes it raises or takes quadratic time.
    """

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special_tokens: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_tokens if skip_special_tokens else {}
        visible = (token for token in reversed(prompt) if token not in self._skipped)
        tail = list(islice(visible, 2 * _MAX_CHARACTER_TOKENS))[::-1]
        boundary = self._last_character_boundary(tail)
        self._previous = tail[boundary - 1] if boundary else None
        self._pending = tail[boundary:]  # the tokens whose text is not out yet
        # A prompt of token ids may end inside a character. Only what completes it is new text.
        self._prompt_text = self._decode(self._pending)

    def step(self, token: int) -> str:
        """Return the text that `token` adds, which is empty until a character is complete."""
        if token in self._skipped:
            return ""
        self._pending = [*self._pending, token]
        text = self._decode(self._pending)
        if text and not text.endswith(_REPLACEMENT):
            return self._release(text, len(self._pending))
        if len(self._pending) <= _MAX_PENDING:
            return ""
        # Give out all but the last tokens, which may begin a character, if that splits none.
        count = len(self._pending) - _MAX_CHARACTER_TOKENS + 1
        start, rest = self._decode(self._pending[:count]), self._decode(self._pending[count:])
        return self._release(start, count) if start + rest == text else ""

    def peek(self, token: int) -> str:
        """Return what `step` would, without advancing. A special token gives its own text."""
        return self._skipped[token] if token in self._skipped else copy(self).step(token)

    def flush(self) -> str:
        """Return the text of the tokens still held back, with U+FFFD for their invalid bytes."""
        return self._release(self._decode(self._pending), len(self._pending))

    def _decode(self, tokens: list[int]) -> str:
        context, length = self._vocabulary.context_after(self._previous)
        return self._vocabulary.decode(context + tokens)[length:] if tokens else ""

    def _release(self, text: str, count: int) -> str:
        """Give out the text of the first `count` pending tokens, less what the prompt had of it."""
        if count:
            self._previous, self._pending = self._pending[count - 1], self._pending[count:]
        repeated, self._prompt_text = self._prompt_text, ""
        while not text.startswith(repeated):
            repeated = repeated[:-1]
        return text[len(repeated) :]

    def _last_character_boundary(self, tokens: list[int]) -> int:
        """Count the tokens up to the last whole character, leaving at most three after it."""
        earliest = max(len(tokens) - _MAX_CHARACTER_TOKENS + 1, 0)
        for end in range(len(tokens), earliest, -1):
            starts = range(end - 1, max(end - _MAX_CHARACTER_TOKENS, 0) - 1, -1)
            texts = (self._vocabulary.decode(tokens[start:end]) for start in starts)
            if any(not text.endswith(_REPLACEMENT) for text in texts):
                return end
        return earliest
