"""Reads a model's forward, to tell whether `DeferredLogits` can stand in for its logits."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

_METHODS = ("float", "contiguous", "tanh")


def why_logits_are_needed(forward: Callable[..., Any], head_name: str) -> str | None:
    """None if `forward` only scales and softcaps the head's result, for its loss and its output."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(forward))).body
    except (OSError, SyntaxError, TypeError):
        return "the source of the model's forward can't be read"
    nodes = list(ast.walk(function))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    # The forward is given a stand-in for `self`, which must not get out.
    if any(
        name.id in ("super", "capture_outputs")
        or (name.id == "self" and not _is_attribute_access(parents[name]))
        for name in names
    ):
        return "the model's forward hands its work to other code"

    pending: list[ast.AST] = [node for node in nodes if _calls(node, f"self.{head_name}")]
    variables, reaches_loss = set[str](), False
    while pending:
        logits = pending.pop()
        user = parents[logits]
        user = parents[user] if isinstance(user, ast.keyword) else user
        if _calls(user, "self.loss_function"):
            reaches_loss = True
        elif _scales(user, logits) or _calls(user, "torch.tanh", "nn.functional.tanh", "F.tanh"):
            pending.append(user)
        elif isinstance(user, ast.Attribute) and user.attr in _METHODS:
            pending.append(parents[user])
        elif isinstance(user, ast.Assign) and isinstance(target := user.targets[0], ast.Name):
            if target.id not in variables:
                variables.add(target.id)
                pending += [n for n in names if n.id == target.id and isinstance(n.ctx, ast.Load)]
        elif not _is_output(user, parents):
            return f"the model's forward reads the logits, in `{ast.unparse(user)[:60]}`"
    return None if reaches_loss else "the model doesn't pass its logits to loss_function"


def _calls(node: ast.AST, *functions: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in functions


def _is_attribute_access(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) or _calls(node, "getattr", "hasattr")


def _scales(node: ast.AST, logits: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and (
        isinstance(node.op, ast.Mult) or (isinstance(node.op, ast.Div) and node.left is logits)
    )


def _is_output(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether this is ``return SomeOutput(...)``, or the tuple in ``(logits,) + outputs[1:]``."""
    if isinstance(node, ast.Tuple):
        return isinstance(parents[node], ast.BinOp | ast.Return)
    is_returned = isinstance(parents.get(node), ast.Return)
    return isinstance(node, ast.Call) and is_returned and "Output" in ast.unparse(node.func)
