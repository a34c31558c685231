"""Lets objects that hold tensors pass through torch.compile and torch.export."""

import dataclasses
import json
from typing import Any

from fusedops.runtime.compat import pytree


def register_pytree(cls: Any, constants: tuple[str, ...]) -> None:
    """Register a dataclass. `constants` names its fields that are ints, strings, bools or None;
    the others are tensors or None.
    """
    tensors = [field.name for field in dataclasses.fields(cls) if field.name not in constants]

    def flatten(value: Any) -> tuple[list[Any], Any]:
        present = tuple(name for name in tensors if getattr(value, name) is not None)
        context = (present, tuple(getattr(value, name) for name in constants))
        return [getattr(value, name) for name in present], context

    def flatten_with_keys(value: Any) -> tuple[list[Any], Any]:
        leaves, context = flatten(value)
        return list(zip(map(pytree.GetAttrKey, context[0]), leaves, strict=True)), context

    def unflatten(leaves: Any, context: Any) -> Any:
        fields = dict.fromkeys(tensors)
        fields.update(zip((*context[0], *constants), (*leaves, *context[1]), strict=True))
        return cls(**fields)

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=f"fusedops.{cls.__name__}",
        to_dumpable_context=json.dumps,
        from_dumpable_context=lambda text: tuple(map(tuple, json.loads(text))),
        flatten_with_keys_fn=flatten_with_keys,
    )
