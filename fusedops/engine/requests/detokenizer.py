"""Turns generated tokens into text that only ever grows, with tokenizers' `DecodeStream`."""

import copy
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers.decoders import DecodeStream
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
        # A SentencePiece decoder drops the text's first space, so later tokens are decoded after a
        # plain one. The prompt's own won't do: one invalid byte spoils a whole run of byte tokens.
        self.anchor = list(islice(filter(self._is_plain, range(self.backend.get_vocab_size())), 1))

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

    `DecodeStream` handles valid text. This class gives it its context, and restarts it past invalid
    bytes, on which it would raise or take quadratic time.
    """

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special_tokens: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._pending: list[int]  # the tokens whose text is not out yet
        self._stream: DecodeStream
        self._skipped = vocabulary.special_tokens if skip_special_tokens else {}
        visible = (token for token in reversed(prompt) if token not in self._skipped)
        tail = list(islice(visible, 2 * _MAX_CHARACTER_TOKENS))[::-1]
        boundary = self._last_character_boundary(tail)
        self._restart(has_context=boundary > 0, pending=tail[boundary:])
        # A prompt of token ids may end inside a character. Only what completes it is new text.
        self._prompt_text = self._decode(self._pending)

    def step(self, token: int) -> str:
        """Return the text that `token` adds, which is empty until a character is complete."""
        if token in self._skipped:
            return ""
        self._pending.append(token)
        try:
            text = self._stream.step(self._vocabulary.backend, token)
        except Exception:  # its only type: an invalid byte has changed text that was already out
            return self.flush()
        if text is not None:
            self._pending, self._context = [], self._vocabulary.anchor
            return self._after_prompt(text)
        return self._release_invalid_bytes() if len(self._pending) > _MAX_PENDING else ""

    def peek(self, token: int) -> str:
        """Return what `step` would, without advancing. A special token gives its own text."""
        if token in self._skipped:
            return self._skipped[token]
        branch = copy.copy(self)
        branch._stream, branch._pending = copy.copy(self._stream), self._pending[:]
        return branch.step(token)

    def flush(self) -> str:
        """Return the text of the tokens still held back, with U+FFFD for their invalid bytes."""
        text = self._after_prompt(self._decode(self._pending))
        self._restart(has_context=True, pending=[])
        return text

    def _release_invalid_bytes(self) -> str:
        """Give out all but the last tokens, which may begin a character, if that splits none."""
        kept = _MAX_CHARACTER_TOKENS - 1
        released, rest = self._pending[:-kept], self._pending[-kept:]
        text = self._decode(released)
        if text + self._decode(rest) != self._decode(self._pending):
            return ""
        self._restart(has_context=True, pending=rest)
        return self._after_prompt(text)

    def _restart(self, has_context: bool, pending: list[int]) -> None:
        from tokenizers.decoders import DecodeStream  # `import fusedops` needs no model library

        self._context = self._vocabulary.anchor if has_context else []
        self._stream = DecodeStream(self._context)
        self._pending = pending
        if pending:  # their text is empty or ends in U+FFFD, so the stream holds them back
            self._stream.step(self._vocabulary.backend, pending)

    def _decode(self, tokens: list[int]) -> str:
        decode = self._vocabulary.decode
        return decode(self._context + tokens)[len(decode(self._context)) :] if tokens else ""

    def _after_prompt(self, text: str) -> str:
        """Drop the start of the first text, as far as it repeats the prompt's last tokens."""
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
