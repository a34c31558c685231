"""Renders a chat template, and refuses whatever it would leave out of the prompt."""

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fusedops.checkpoints.errors import blame

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Messages = list[dict[str, Any]]

# A template may spell these otherwise or have no use for them, and the prompt loses nothing.
_NEED_NOT_BE_READ = {
    *("add_generation_prompt", "continue_final_message"),
    *("role", "content", "tool_call_id"),
}
_PART_TYPES = ("text", "image", "image_url", "audio", "input_audio", "video", "file")


def is_parts(content: object) -> bool:
    """Whether a message's content is a list of parts, as opposed to a tool's JSON result."""
    return isinstance(content, list | tuple) and any(
        isinstance(part, Mapping) and part.get("type") in _PART_TYPES for part in content
    )


def render(tokenizer: "TokenizersBackend", messages: Messages, variables: dict[str, Any]) -> str:
    with blame("the model's chat template refuses the messages"):
        return tokenizer.apply_chat_template(messages, tokenize=False, **variables)


@functools.lru_cache(8)
def _names_in(template: str) -> frozenset[str]:
    """Return the names and strings in a template's code, as opposed to its text and comments."""
    import jinja2  # `import fusedops` should stay quick

    with blame("the model has no usable chat template"):
        tokens = list(jinja2.Environment().lex(template))
    return frozenset(value.strip("'\"") for _, kind, value in tokens if kind in ("name", "string"))


def refuse_what_is_left_out(
    tokenizer: "TokenizersBackend",
    template: str,
    messages: Messages,
    variables: dict[str, Any],
    text: str,
) -> None:
    """Raise unless every tool, variable, message and field of a message has a part in `text`."""
    # A template that names something may rightly print nothing for it, as for the default value
    # of `enable_thinking`. That never holds for tools and their calls.
    known = (_names_in(template) | _NEED_NOT_BE_READ) - {"tools", "tool_calls"}
    for name in sorted(variables.keys() - known, key=str):
        if render(tokenizer, messages, _without(variables, name)) == text:
            raise ValueError(f"the model's chat template never reads {name}: leave it out")
    # A tool's result may carry its function's name, which the call before it already gives.
    fields = {
        key for message in messages for key, value in message.items()
        if value and (message["role"], key) != ("tool", "name")
    }  # fmt: skip
    for name in sorted(fields - known, key=str):
        if render(tokenizer, [_without(each, name) for each in messages], variables) == text:
            raise ValueError(
                f"the model's chat template never reads {name}: leave it out of the messages"
            )
    _refuse_dropped_messages(tokenizer, messages, variables)
    _refuse_dropped_results(tokenizer, messages, variables, text)


def _refuse_dropped_messages(
    tokenizer: "TokenizersBackend", messages: Messages, variables: dict[str, Any]
) -> None:
    """Mark the messages, and look for the marks. The model's own turns may be cut on purpose."""
    marked, marks = list(messages), {}
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and (content := message["content"]):
            mark = f"fusedops{index}mark"
            if isinstance(content, str):
                marked[index], marks[index] = message | {"content": content + mark}, mark
            elif is_parts(content):
                last = content[-1] | {"text": content[-1]["text"] + mark}
                marked[index], marks[index] = message | {"content": [*content[:-1], last]}, mark
    found = set(re.findall(r"fusedops\d+mark", render(tokenizer, marked, variables).lower()))
    for index, mark in marks.items():
        if mark not in found:
            raise ValueError(
                f"the model's chat template leaves out message {index}, whose role is "
                f"{messages[index]['role']!r}: put its text in a user message"
            )


def _refuse_dropped_results(
    tokenizer: "TokenizersBackend", messages: Messages, variables: dict[str, Any], text: str
) -> None:
    """Many templates print nothing for a tool's result that isn't text. Change each, to see."""
    for index, message in enumerate(messages):
        if isinstance(content := message["content"], str) or is_parts(content):
            continue
        other = content + 1 if isinstance(content, int | float) else {"fusedops": "mark"}
        changed = message | {"content": [other] if isinstance(content, list | tuple) else other}
        if (
            render(tokenizer, [*messages[:index], changed, *messages[index + 1 :]], variables)
            == text
        ):
            raise ValueError(
                f"the model's chat template leaves out message {index}, whose content is a "
                f"{type(content).__name__}: pass json.dumps of it"
            )


def _without(mapping: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != name}
