"""Reads and writes the JSON Lines of `fusedops generate --prompts`."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from fusedops.engine.outputs import RequestOutput
from fusedops.engine.params import SamplingParams
from fusedops.engine.requests.chat import ChatOptions, is_conversation
from fusedops.runtime.files import read_text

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
    repetition_penalty presence_penalty frequency_penalty length_penalty no_repeat_ngram_size
    logit_bias bad_words bad_words_ids allowed_token_ids typical_p best_of num_beams use_beam_search
    response_format structured_outputs guided_json guided_regex guided_choice guided_grammar
    tool_choice functions function_call documents chat_template system system_prompt
    reasoning_effort enable_thinking top_logprobs echo suffix
    stop_strings stop_sequences eos_token_id include_stop_str_in_output add_special_tokens
    truncate_prompt_tokens lora_request multi_modal_data prompt_embeds sampling_params extra_body
    generation_config parallel_tool_calls spaces_between_special_tokens detokenize logits_processors
""".split()  # noqa: SIM905


class Line(NamedTuple):
    """One request of the file."""

    number: int
    fields: dict[str, Any]
    prompt: Any
    params: SamplingParams
    chat_options: ChatOptions | None  # None unless the prompt is a conversation


def read_prompts(path: Path, defaults: SamplingParams) -> list[Line]:
    lines = []
    # Not splitlines, which also cuts at separators that a JSON string may hold.
    for number, text in enumerate(read_text(path).split("\n"), 1):
        try:
            if text.strip():
                lines.append(_parse(number, json.loads(text), defaults))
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


def _parse(number: int, value: Any, defaults: SamplingParams) -> Line:
    fields = value if isinstance(value, dict) else {"prompt": value}
    # Tables write null for a cell that is empty.
    given = {key: each for key, each in fields.items() if each is not None}
    keys = [key for key in _PROMPTS if key in given]
    if len(keys) != 1:
        raise ValueError(f"its keys are {list(fields)}, expected one of {', '.join(_PROMPTS)}")
    expected, accepts = _PROMPTS[keys[0]]
    if not accepts(given[keys[0]]):
        raise ValueError(f"{keys[0]} is {json.dumps(given[keys[0]])[:40]}, expected {expected}")
    if taken := [key for key in _RESULTS if key in given]:
        raise ValueError(f"the result would overwrite its {taken[0]!r}: rename that key")
    if given.get("tool_choice") == "auto":  # what `tools` alone means
        del given["tool_choice"]
    if unsupported := [key for key in _UNSUPPORTED if key in given]:
        options = ", ".join(_PARAMS + _CHAT_OPTIONS)
        raise ValueError(f"{unsupported[0]} is not supported; the options are {options}")
    own = {key: _whole(given[key]) for key in _PARAMS if key in given}
    chat = {key: given[key] for key in _CHAT_OPTIONS if key in given}
    if chat and keys != ["messages"]:
        raise ValueError(f"{next(iter(chat))} is for the chat template, and needs messages")
    chat_options = ChatOptions(**chat) if keys == ["messages"] else None
    return Line(number, fields, given[keys[0]], dataclasses.replace(defaults, **own), chat_options)


def _whole(value: Any) -> Any:
    """Turn 2.0 into 2, since pandas writes a column of integers with gaps as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)
