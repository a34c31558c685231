"""`SamplingParams`: how a request is sampled, and when it stops."""

import math
import reprlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

MAX_N = 2**14  # as in vLLM
MAX_STOP_STRINGS = 1024
MAX_STOP_LENGTH = 1024


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """vLLM's sampling parameters, with its defaults and meanings. A bad value raises when set.

    Attributes:
        n: completions for each prompt, up to 16,384.
        temperature: 0 is greedy.
        top_p: keep the fewest likeliest tokens whose probabilities reach this.
        top_k: keep this many likeliest tokens; 0 or -1 keeps all.
        min_p: drop tokens less likely than this share of the likeliest.
        seed: gives a prompt the same samples whatever else is in the batch. Different prompts,
            and a prompt's `n` completions, draw independently.
        max_tokens: for each completion; None goes on to the model's length.
        stop: strings that end a completion, and are left out of its text. There may be 1,024, of
            up to 1,024 characters each.
        stop_token_ids: tokens that end a completion, besides the model's end tokens.
        ignore_eos: go on past the model's end tokens.
        logprobs: report this many likeliest tokens at each step, and the chosen one; -1 for all.
        min_tokens: no end token, stop token or stop string ends a completion before this many.
        skip_special_tokens: leave special tokens out of the text.
        prompt_logprobs: as `logprobs`, for each token of the prompt but the first.
        repetition_penalty: divides the positive logits, and multiplies the negative ones, of the
            tokens in the prompt and in the completion so far. 1 is off.
        presence_penalty: is subtracted from the logit of each token in the completion so far.
        frequency_penalty: is subtracted once for each time that the completion holds the token.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    min_tokens: int = 0
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_lengths(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _RULES:
            expected, accepts = _RULES[name]
            if not accepts(value):
                raise ValueError(f"{name} is {reprlib.repr(value)}, expected {expected}")
        object.__setattr__(self, name, value)


def check_lengths(params: SamplingParams) -> None:
    """Check the one rule that involves two fields, which may be set in either order."""
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise ValueError(
            f"min_tokens is {params.min_tokens}, expected at most max_tokens={params.max_tokens}"
        )


def stop_strings(params: SamplingParams) -> Sequence[str]:
    return [params.stop] if isinstance(params.stop, str) else params.stop or ()


def _is_int(value: Any, low: float = -math.inf) -> bool:
    return isinstance(value, Integral) and int(value) >= low


def _is_number(value: Any, high: float, low: float = 0) -> bool:
    return isinstance(value, Real) and low <= value <= min(high, sys.float_info.max)  # type: ignore[operator]


def _is_stop_string(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_STOP_LENGTH


def _are_stop_strings(value: Any) -> bool:
    return _is_list_of(value, _is_stop_string) and len(value) <= MAX_STOP_STRINGS


def _is_list_of(value: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(accepts, value))


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "n": (f"an integer from 1 to {MAX_N}", lambda v: _is_int(v, 1) and v <= MAX_N),
    "temperature": ("a finite number of at least 0", lambda v: _is_number(v, math.inf)),
    "top_p": ("a number above 0 and at most 1", lambda v: _is_number(v, 1) and v > 0),
    "top_k": ("an integer of at least -1", lambda v: _is_int(v, -1)),
    "min_p": ("a number from 0 to 1", lambda v: _is_number(v, 1)),
    "seed": ("an integer or None", lambda v: v is None or _is_int(v)),
    "max_tokens": ("an integer of at least 1, or None", lambda v: v is None or _is_int(v, 1)),
    "stop": (
        f"up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters",
        lambda v: v is None or _is_stop_string(v) or _are_stop_strings(v),
    ),
    "stop_token_ids": ("a list of token ids", lambda v: v is None or _is_list_of(v, _is_int)),
    "ignore_eos": ("True or False", lambda v: v in (True, False, None)),
    "min_tokens": ("an integer of at least 0", lambda v: _is_int(v, 0)),
    "skip_special_tokens": ("True or False", lambda v: v in (True, False)),
    "logprobs": ("an integer of at least -1, or None", lambda v: v is None or _is_int(v, -1)),
    "repetition_penalty": ("a finite number above 0", lambda v: _is_number(v, math.inf) and v > 0),
    "presence_penalty": ("a number from -2 to 2", lambda v: _is_number(v, 2, low=-2)),
}
_RULES["frequency_penalty"] = _RULES["presence_penalty"]
_RULES["prompt_logprobs"] = _RULES["logprobs"]
