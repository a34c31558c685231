"""Checks a request's prompt and sampling parameters, before any work is done."""

import operator
from collections.abc import Mapping, Sequence, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any

from fusedops.engine.outputs import RequestOutput
from fusedops.engine.params import SamplingParams, check_lengths, stop_strings
from fusedops.engine.requests.detokenizer import Vocabulary
from fusedops.engine.requests.limits import Limits

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Prompt = str | Sequence[int] | Mapping[str, Any]


def check_params(
    request_id: str, params: SamplingParams, limits: Limits, vocabulary: Vocabulary | None
) -> None:
    """Refuse sampling parameters with a stop condition that this model could never meet."""
    name = f"request {request_id}"
    if not isinstance(params, SamplingParams):
        raise TypeError(f"{name} has {type(params).__name__} parameters, expected SamplingParams")
    check_lengths(params)
    for token in params.stop_token_ids or ():
        if not 0 <= token < limits.vocab_size:
            raise ValueError(
                f"{name} has stop token id {token}, expected 0 to {limits.vocab_size - 1}"
            )
    if not params.stop:
        return
    if vocabulary is None:
        raise ValueError(f"{name} has stop strings, and the model has no tokenizer")
    skipped = set(vocabulary.special_tokens.values()) if params.skip_special_tokens else set()
    for stop in set(stop_strings(params)) - skipped:
        if hidden := next((token for token in skipped if token in stop), None):
            raise ValueError(
                f"{name} has the stop string {stop!r}, and {hidden} is left out of the text: "
                "stop on that token alone, or set skip_special_tokens=False"
            )


def make_request(
    request_id: str, prompt: Prompt, limits: Limits, tokenizer: "TokenizersBackend | None"
) -> RequestOutput:
    """Tokenize and check a prompt, and return its result with no completion yet."""
    name = f"request {request_id}"
    if isinstance(prompt, Mapping):
        if set(prompt) not in ({"prompt"}, {"prompt_token_ids"}):
            raise ValueError(f"{name} has keys {list(prompt)}, expected prompt or prompt_token_ids")
        (prompt,) = prompt.values()
    if not isinstance(prompt, str):
        tokens = _token_ids(name, prompt, limits)
    elif tokenizer is None:
        raise ValueError(f"{name} is text, and the model has no tokenizer: pass token ids")
    else:
        limits.check_text(name, prompt, tokenizer)
        tokens = tokenizer.encode(prompt, verbose=False) if prompt else []
    if not tokens:
        raise ValueError(f"{name} has an empty prompt")
    limits.check_length(name, len(tokens))
    vocab_size = limits.vocab_size
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise ValueError(f"{name} has token id {token}, expected 0 to {vocab_size - 1}")
    return RequestOutput(request_id, prompt if isinstance(prompt, str) else None, tokens, [])


def _token_ids(name: str, prompt: Any, limits: Limits) -> list[int]:
    try:
        if isinstance(prompt, bytes):
            raise TypeError("bytes are not text")
        if isinstance(prompt, Sized):
            limits.check_length(name, len(prompt))
        # An iterator that gets this far is refused for its length.
        return [operator.index(token) for token in islice(prompt, limits.max_model_len)]
    except TypeError as error:
        raise TypeError(f"{name} is neither a string nor a list of token ids: {error}") from None
