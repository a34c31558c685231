"""The sizes that bound a request. Each is checked before the memory is spent."""

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from fusedops.engine.params import SamplingParams

if TYPE_CHECKING:
    from transformers import TokenizersBackend

MAX_COMPLETIONS = 2**20  # in one call
MAX_HELD_TOKENS = 2**28  # in one call, where every completion holds a copy of its prompt
MAX_LOGPROBS = 2**26  # in one request's result, where each is an object of some 200 bytes
MAX_CHARACTERS_PER_TOKEN = 32  # of max_model_len; ordinary text has about 4

# Tokenizing takes some 300 bytes for each token, so a long text is first counted in blocks.
_BLOCK_CHARACTERS = 2**14
_MOST_TOKENS_ADDED_BY_A_CUT = 64

Item = TypeVar("Item")


class Limits(NamedTuple):
    """The sizes of one engine that bound a request."""

    max_model_len: int
    cache_tokens: int  # the KV cache's capacity
    vocab_size: int

    @property
    def max_characters(self) -> int:
        return max(MAX_CHARACTERS_PER_TOKEN * self.max_model_len, 4 * _BLOCK_CHARACTERS)

    def check_text(self, name: str, text: str, tokenizer: "TokenizersBackend") -> None:
        """Refuse a text that can't fit, having tokenized little more of it than would."""
        if len(text) > self.max_characters:
            raise ValueError(
                f"{name} has {len(text)} characters, and max_model_len={self.max_model_len} "
                f"allows a prompt {self.max_characters}"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode at character {error.start}") from None
        if len(text) <= max(self.max_model_len, _BLOCK_CHARACTERS):
            return
        least = 0
        for start in range(0, len(text), _BLOCK_CHARACTERS):
            block = tokenizer.encode(text[start : start + _BLOCK_CHARACTERS], verbose=False)
            least += len(block) - _MOST_TOKENS_ADDED_BY_A_CUT
            self.check_length(name, least, is_exact=False)

    def check_length(self, name: str, num_tokens: int, is_exact: bool = True) -> None:
        has = f"{name} has {'' if is_exact else 'at least '}{num_tokens} prompt tokens"
        if num_tokens >= self.max_model_len:
            raise ValueError(
                f"{has}, which leaves no room for more within max_model_len={self.max_model_len}"
            )
        if num_tokens > self.cache_tokens:
            raise ValueError(f"{has}, and the KV cache holds {self.cache_tokens}: raise num_pages")

    def check_logprobs(self, name: str, prompt_length: int, params: SamplingParams) -> None:
        def per_token(count: int | None) -> int:
            if count is None:
                return 0
            return self.vocab_size if count < 0 else min(int(count) + 1, self.vocab_size)

        room = self.max_model_len - prompt_length
        num_generated = int(params.n) * min(int(params.max_tokens or room), room)
        total = num_generated * per_token(params.logprobs)
        total += prompt_length * per_token(params.prompt_logprobs)
        if total > MAX_LOGPROBS:
            raise ValueError(
                f"{name} asks for up to {total} log-probabilities, and the limit is "
                f"{MAX_LOGPROBS}: lower logprobs, prompt_logprobs, max_tokens or n"
            )


def bounded_list(prompts: Iterable[Item]) -> list[Item]:
    """List a call's prompts, which may come from an iterator that never ends."""
    listed = list(islice(prompts, MAX_COMPLETIONS + 1))
    check_call(len(listed))
    return listed


def check_call(num_completions: int, num_held_tokens: int = 0) -> None:
    if num_completions > MAX_COMPLETIONS:
        raise ValueError(
            f"the prompts ask for more than {MAX_COMPLETIONS} completions: give them in parts"
        )
    if num_held_tokens > MAX_HELD_TOKENS:
        raise ValueError(
            f"the prompts have more than {MAX_HELD_TOKENS} tokens, counted once for each of their "
            "completions: give them in parts, or lower n"
        )
