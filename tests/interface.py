"""Lists the public interface. `python -m tests.interface` adds what is new to the record."""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import torch
import typer

from fusedops.cli.app import app
from fusedops.runtime.registry import OPS

RECORD = Path(__file__).with_name("interface.json")
MODULES = (
    "fusedops",
    "fusedops.nn",
    "fusedops.integrations.flash_attn",
    "fusedops.integrations.transformers",
)


def public_objects():
    """Each public function and class, by its dotted name."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def own_members(cls):
    """The public methods and properties that fusedops defines on a class."""
    for name in dir(cls):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        member = inspect.getattr_static(cls, name)
        is_code = isinstance(member, property | classmethod) or inspect.isfunction(member)
        if is_code and not name.startswith("_") and owner.__module__.startswith("fusedops"):
            yield name, member if isinstance(member, property) else getattr(cls, name)


def is_opaque(cls):
    """Whether users only receive it: a dataclass whose fields are private."""
    return dataclasses.is_dataclass(cls) and dataclasses.fields(cls)[0].name.startswith("_")


def parameters_of(function):
    """Each as its source would read, after "*" if it is keyword-only."""
    return [
        "*" * (each.kind is each.KEYWORD_ONLY) + str(each.replace(annotation=each.empty))
        for each in inspect.signature(function).parameters.values()
    ]


def describe():
    interface = {}
    for name, value in public_objects():
        interface[name] = [] if is_opaque(value) else parameters_of(value)
        for member_name, member in own_members(value) if inspect.isclass(value) else ():
            is_property = isinstance(member, property)
            interface[f"{name}.{member_name}"] = [] if is_property else parameters_of(member)
    for name in OPS:
        if not name.startswith("_"):
            schema = getattr(torch.ops.fusedops, name).default._schema
            interface[f"torch.ops.fusedops.{name}"] = [str(schema)]
    for name, command in typer.main.get_command(app).commands.items():
        interface[f"fusedops {name}"] = [
            f"*{flag}={each.default!r}" if flag.startswith("-") else f"{flag}={each.default!r}"
            for each in command.params
            for flag in each.opts + each.secondary_opts
        ]
    return interface


def breaks(recorded, current):
    """What a program that was written against `recorded` would trip over in `current`."""
    for name, old in recorded.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        new = current[name]
        positional = [each for each in old if not each.startswith("*")]
        if [each for each in new if not each.startswith("*")][: len(positional)] != positional:
            yield f"{name} took {positional}, and now takes {new}"
        for each in set(old) - set(positional):
            if each not in new and each[1:] not in new:
                yield f"{name} has lost {each}"
        for each in new:
            if each not in old and f"*{each}" not in old and "=" not in each:
                yield f"{name} now requires {each}"


if __name__ == "__main__":
    recorded = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    if faults := list(breaks(recorded, describe())):
        raise SystemExit("\n".join(faults))
    entries = (f" {json.dumps(name)}: {json.dumps(each)}" for name, each in describe().items())
    RECORD.write_text("{\n" + ",\n".join(entries) + "\n}\n")
