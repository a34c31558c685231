"""Renders docs/api.md from the docstrings: `python -m tests.api_reference`."""

import inspect
import re
import textwrap
from pathlib import Path

from tests.interface import is_opaque, own_members, public_objects

PAGE = Path(__file__).parent.parent / "docs/api.md"
_INTRODUCTION = """# API reference

This page is generated from the docstrings by `python -m tests.api_reference`. In shapes, T is
tokens, B sequences, H the hidden size, Hq and Hkv the query and KV heads, D the head size,
E experts and I an expert's width.
[The rules for every op](ops.md#rules-for-every-op) apply throughout."""


def render():
    blocks, seen = [_INTRODUCTION], []
    for name, value in public_objects():
        # flash-attn's functions are documented by flash-attn, and migrating.md has the differences.
        if value in seen or ".flash_attn." in name:
            continue
        seen.append(value)
        blocks += [f"## {name}", *[_signature(name, value)] * (not is_opaque(value))]
        blocks.append(_markdown(inspect.getdoc(value)))
        for member_name, member in own_members(value) if inspect.isclass(value) else ():
            if text := member.__doc__:
                call = "" if isinstance(member, property) else _parameters(member)
                blocks.append(f"**`.{member_name}{call}`** {_markdown(inspect.cleandoc(text))}")
    return "\n\n".join(blocks) + "\n"


def _parameters(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def _signature(name, function):
    call = name.rpartition(".")[2] + _parameters(function)
    return f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"


def _markdown(docstring):
    """Turns the Args section into a list, and Returns into a sentence."""
    text = docstring.replace("``", "`")
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.M)
    text = re.sub(r"^Returns:\n +", "Returns: ", text, flags=re.M)
    text = re.sub(r"^    (\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {4,}", "  ", text, flags=re.M)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
