"""Reads and writes the JSON Lines of `fusedops generate --prompts`."""

import dataclasses
import difflib
import functools
import json
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from fusedops.cli.sampling import SamplingFlags
from fusedops.engine.outputs import RequestOutput
from fusedops.engine.params import SamplingParams
from fusedops.engine.requests.chat import ChatOptions, is_conversation
from fusedops.engine.requests.limits import MAX_COMPLETIONS
from fusedops.runtime.files import read_text

MAX_LINE_CHARACTERS = 2**24

_PARAMS = [field.name for field in dataclasses.fields(SamplingParams)]
_CHAT_OPTIONS = [field.name for field in dataclasses.fields(ChatOptions)]
_PROMPTS = {
    "prompt": ("text or a list of token ids", lambda v: isinstance(v, str) or _is_ids(v)),
    "prompt_token_ids": ("a list of token ids", lambda v: _is_ids(v)),
    "messages": ('a list such as [{"role": "user", "content": "Hi"}]', is_conversation),
}
_RESULTS = ("text", "token_ids", "finish_reason", "outputs")

# Any other key passes through. These, from OpenAI's, vLLM's and transformers' requests, would look
# as if they had been obeyed.
_UNSUPPORTED = """
    max_new_tokens max_completion_tokens max_output_tokens max_length min_new_tokens do_sample
    min_length num_return_sequences candidate_count num_predict repeat_penalty random_seed
    length_penalty no_repeat_ngram_size suppress_tokens sequence_bias penalty_alpha
    logit_bias bad_words bad_words_ids allowed_token_ids typical_p best_of num_beams use_beam_search
    response_format structured_outputs guided_json guided_regex guided_choice guided_grammar
    tool_choice functions function_call documents chat_template system system_prompt
    reasoning_effort enable_thinking top_logprobs echo suffix
    stop_strings stop_sequences eos_token_id include_stop_str_in_output add_special_tokens
    truncate_prompt_tokens lora_request multi_modal_data prompt_embeds sampling_params extra_body
    generation_config parallel_tool_calls spaces_between_special_tokens detokenize logits_processors
    max_new_token max_len max_gen_len max_tokens_to_sample n_predict stop_sequence stop_words
    stop_token stop_tokens
""".split()  # noqa: SIM905
# Other interfaces nest their options under these.
_NESTS = ("parameters", "params", "options", "config", "generation_kwargs", "generate_kwargs")


class Line(NamedTuple):
    """One request of the file."""

    number: int
    fields: dict[str, Any]
    prompt: Any
    flags: SamplingFlags
    chat_options: ChatOptions | None  # None unless the prompt is a conversation


def read_prompts(path: Path, defaults: SamplingFlags) -> list[Line]:
    content, lines = read_text(path), []
    if content.count("\n") + (content[-1] != "\n") > MAX_COMPLETIONS:
        raise ValueError(f"{path} has more than {MAX_COMPLETIONS} lines: pass a part of it")
    # Not splitlines, which also cuts at separators that a JSON string may hold.
    for number, text in enumerate(content.split("\n"), 1):
        try:
            if len(text) > MAX_LINE_CHARACTERS:
                raise ValueError(f"it has more than {MAX_LINE_CHARACTERS} characters")
            if text.strip():
                lines.append(_parse(number, json.loads(text, object_pairs_hook=_object), defaults))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}: not JSON ({error.msg} at column {error.colno}); "
                'expected one value per line, such as {"prompt": "Hi"}'
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return lines


def result_of(line: Line, request: RequestOutput) -> dict[str, Any]:
    """Join the line's own fields, the first completion's, and all completions as `outputs`."""
    outputs = [dataclasses.asdict(output) for output in request.outputs]
    result = line.fields | {key: outputs[0][key] for key in _RESULTS[:3]} | {"outputs": outputs}
    if request.prompt_logprobs is not None:  # they take the place of the option that asked
        result["prompt_logprobs"] = dataclasses.asdict(request)["prompt_logprobs"]
    return result


def _parse(number: int, value: Any, defaults: SamplingFlags) -> Line:
    fields = value if isinstance(value, dict) else {"prompt": value}
    # Tables write null for a cell that is empty.
    given = {key: each for key, each in fields.items() if each is not None}
    if given.get("tool_choice") == "auto":  # what `tools` alone means
        del given["tool_choice"]
    for key, each in given.items():
        _refuse_if_it_looks_obeyed(key, each)
    keys = [key for key in _PROMPTS if key in given]
    if len(keys) != 1:
        raise ValueError(f"its keys are {list(fields)}, expected one of {', '.join(_PROMPTS)}")
    expected, accepts = _PROMPTS[keys[0]]
    if not accepts(given[keys[0]]):
        raise ValueError(f"{keys[0]} is {json.dumps(given[keys[0]])[:40]}, expected {expected}")
    if taken := [key for key in _RESULTS if key in given]:
        raise ValueError(f"the result would overwrite its {taken[0]!r}: rename that key")
    own = {key: _whole(given[key]) for key in _PARAMS if key in given}
    chat = {key: given[key] for key in _CHAT_OPTIONS if key in given}
    if chat and keys != ["messages"]:
        raise ValueError(f"{next(iter(chat))} is for the chat template, and needs messages")
    chat_options = ChatOptions(**chat) if keys == ["messages"] else None
    return Line(number, fields, given[keys[0]], defaults.updated(**own), chat_options)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value:
            raise ValueError(f"it has {key!r} twice")
    return fields


def _refuse_if_it_looks_obeyed(key: str, value: Any) -> None:
    if key in _NESTS and isinstance(value, dict) and any(map(_option_meant_by, value)):
        raise ValueError(f"the options in {key!r} are not read: move them to the line itself")
    meant = _option_meant_by(key)
    if meant in _UNSUPPORTED:
        options = ", ".join(_PARAMS + _CHAT_OPTIONS)
        raise ValueError(f"{key} is not supported; the options are {options}")
    if meant not in (None, key):
        raise ValueError(f"{key!r} is not an option: write {meant}, or rename the key")


@functools.lru_cache(1024)
def _option_meant_by(key: str) -> str | None:
    """Return the option that a key spells in any case or style, or misses by a slip."""
    known = {_letters(name): name for name in (*_PARAMS, *_CHAT_OPTIONS, *_PROMPTS, *_UNSUPPORTED)}
    if (letters := _letters(key)) in known:
        return known[letters]
    near = difflib.get_close_matches(letters, map(_letters, _PARAMS + _CHAT_OPTIONS), 1, 0.9)
    return known[near[0]] if near else None


def _letters(key: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", key).casefold()))


def _whole(value: Any) -> Any:
    """Turn 2.0 into 2, since pandas writes a column of integers with gaps as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)
