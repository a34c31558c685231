"""Renders a conversation through the model's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

from fusedops.checkpoints.errors import blame
from fusedops.engine.requests.limits import Limits
from fusedops.engine.requests.templates import is_parts, refuse_what_is_left_out, render

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Conversation = Sequence[Mapping[str, Any]]

# `apply_chat_template` would take these for its own arguments, and never pass them on.
_RESERVED = {
    *("conversation", "messages", "chat_template", "tokenize", "padding", "truncation"),
    *("max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    "tokenizer_kwargs",
}
_READS_TEXT_PARTS = re.compile(r"""\.text\b|['"]text['"]""")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """What a chat request gives the template besides its messages. See `LLM.chat`."""

    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.tools, list | tuple | None):
            raise ValueError(f"tools is {self.tools!r}, expected a list")
        variables = self.chat_template_kwargs
        if not isinstance(variables, Mapping | None):
            raise ValueError(f"chat_template_kwargs is {variables!r}, expected a mapping")
        if reserved := sorted(_RESERVED.intersection(variables or ())):
            raise ValueError(f"chat_template_kwargs has {reserved[0]}, which can't be set")
        for name in ("add_generation_prompt", "continue_final_message"):
            if getattr(self, name) not in (True, False, None):
                raise ValueError(f"{name} is {getattr(self, name)!r}, expected True or False")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message can't both be set")


def is_conversation(value: object) -> TypeGuard[Conversation]:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(each, Mapping) and "role" in each for each in value)


def as_conversations(messages: object) -> Sequence[Conversation]:
    """Accept one conversation or a list of them."""
    if is_conversation(messages):
        return [messages]
    if isinstance(messages, list | tuple) and messages and all(map(is_conversation, messages)):
        return messages
    raise ValueError('messages must be a list such as [{"role": "user", "content": "Hi"}]')


def chat_prompt(
    tokenizer: "TokenizersBackend | None",
    limits: Limits,
    conversation: Conversation,
    options: ChatOptions | None = None,
) -> list[int]:
    """Return the conversation's prompt tokens, or refuse what the template would leave out."""
    if tokenizer is None or not tokenizer.chat_template:
        raise ValueError("the model has no chat template: use generate")

    options = options or ChatOptions()
    variables: dict[str, Any] = {"tools": list(options.tools)} if options.tools else {}
    variables |= options.chat_template_kwargs or {}
    if not variables.get("tools", True):  # an empty list asks for nothing
        del variables["tools"]
    with blame("the model has no usable chat template"):
        template = tokenizer.get_chat_template(tools=variables.get("tools"))
    takes_parts = bool(_READS_TEXT_PARTS.search(template))
    messages = [_with_text_content(message, takes_parts) for message in conversation]
    for message in messages:
        if isinstance(calls := message.get("tool_calls"), list | tuple):
            with blame("a tool call's arguments are not JSON"):
                message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    continues = variables.setdefault("continue_final_message", options.continue_final_message)
    adds_prompt = options.add_generation_prompt
    variables.setdefault(
        "add_generation_prompt", not continues if adds_prompt is None else adds_prompt
    )
    text = render(tokenizer, messages, variables)
    limits.check_text("the conversation", text, tokenizer)
    refuse_what_is_left_out(tokenizer, template, messages, variables, text)
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _with_text_content(message: Mapping[str, Any], takes_parts: bool) -> dict[str, Any]:
    """Join OpenAI-style text parts as vLLM does, or a template would print the list itself."""
    if not isinstance(message["role"], str):
        raise ValueError(f"a message's role is {message['role']!r}, expected text")
    # OpenAI's client writes null for a field that is absent, and templates test only for the key.
    message = {key: each for key, each in message.items() if each is not None}
    if message.get("tool_calls") == []:
        del message["tool_calls"]
    content = message.get("content")
    if content is None and not message.keys() - {"role", "content"}:
        raise ValueError(f"a {message['role']} message has no content")
    if content is None or isinstance(content, str):
        return {**message, "content": content or ""}
    is_texts = isinstance(content, list | tuple) and {*map(type, content)} == {str}
    if message["role"] == "tool" and not (is_texts or is_parts(content)):
        return message  # a tool's result may be any JSON value
    if not isinstance(content, list | tuple):
        raise ValueError(f"a message's content is {content!r}, expected text or a list of parts")
    parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"a message has a part of type {kind!r}, and only text is supported")
    return {**message, "content": parts if takes_parts else "\n".join(p["text"] for p in parts)}


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's API holds a tool call's arguments as a JSON string, and templates want a mapping."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            return {**call, "function": {**function, "arguments": json.loads(arguments or "{}")}}
    return call
