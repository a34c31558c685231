"""Checks a prompt and turns it into a request, before any work is done."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusedops.engine.outputs import RequestOutput
from fusedops.engine.params import SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]


class Limits(NamedTuple):
    """The sizes that bound a request."""

    max_model_len: int
    cache_tokens: int  # the KV cache's capacity
    vocab_size: int


def as_conversations(messages: Any) -> Sequence[Conversation]:
    if is_conversation(messages):
        return [messages]
    if isinstance(messages, list | tuple) and messages and all(map(is_conversation, messages)):
        return messages
    raise ValueError('messages must be a list such as [{"role": "user", "content": "Hi"}]')


def chat_prompt(tokenizer: Any, conversation: Conversation) -> list[int]:
    if tokenizer is None or not tokenizer.chat_template:
        raise ValueError("the model has no chat template: use generate")
    from fusedops.engine.loading.errors import blame

    with blame("the model's chat template refuses the messages"):
        return tokenizer.apply_chat_template(
            conversation, add_generation_prompt=True, return_dict=False
        )


def is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(isinstance(each, Mapping) and "role" in each for each in value)


def make_request(
    limits: Limits, tokenizer: Any, request_id: str, prompt: Prompt, params: SamplingParams
) -> RequestOutput:
    name = f"request {request_id}"
    if not isinstance(params, SamplingParams):
        raise TypeError(f"{name} has {type(params).__name__} parameters, expected SamplingParams")
    if params.stop and tokenizer is None:
        raise ValueError(f"{name} has stop strings, and the model has no tokenizer")
    if isinstance(prompt, Mapping):
        if set(prompt) not in ({"prompt"}, {"prompt_token_ids"}):
            raise ValueError(f"{name} has keys {list(prompt)}, expected prompt or prompt_token_ids")
        (prompt,) = prompt.values()
    tokens = (
        _encode(tokenizer, name, prompt) if isinstance(prompt, str) else _token_ids(name, prompt)
    )
    if not tokens:
        raise ValueError(f"{name} has an empty prompt")
    if len(tokens) >= limits.max_model_len:
        raise ValueError(
            f"{name} has {len(tokens)} prompt tokens, which leaves no room for more within "
            f"max_model_len={limits.max_model_len}"
        )
    if len(tokens) > limits.cache_tokens:
        raise ValueError(
            f"{name} has {len(tokens)} prompt tokens, and the KV cache holds "
            f"{limits.cache_tokens}: raise num_pages"
        )
    vocab_size = limits.vocab_size
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise ValueError(f"{name} has token id {token}, expected 0 to {vocab_size - 1}")
    return RequestOutput(request_id, prompt if isinstance(prompt, str) else None, tokens, [])


def _encode(tokenizer: Any, name: str, text: str) -> list[int]:
    if tokenizer is None:
        raise ValueError(f"{name} is text, and the model has no tokenizer: pass token ids")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode at character {error.start}") from None
    return tokenizer.encode(text, verbose=False) if text else []


def _token_ids(name: str, prompt: Any) -> list[int]:
    try:
        if isinstance(prompt, bytes):
            raise TypeError("bytes are not text")
        return [operator.index(token) for token in prompt]
    except TypeError as error:
        raise TypeError(f"{name} is neither a string nor a list of token ids: {error}") from None
