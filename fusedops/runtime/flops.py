"""Gives ops' FLOP formulas to torch's counter, as soon as anyone imports it.

Importing it here would import Triton, and double the time that `import fusedops` takes.
"""

import importlib.abc
import sys
from collections.abc import Callable
from typing import Any

_COUNTER = "torch.utils.flop_counter"
_waiting: list[tuple[Any, Callable[..., int]]] = []


def count_flops_with(op: Any, formula: Callable[..., int]) -> None:
    """`formula` takes the op's arguments."""
    _waiting.append((op, formula))
    if _COUNTER in sys.modules:
        _hand_over(sys.modules[_COUNTER])
    elif _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


def _hand_over(counter: Any) -> None:
    while _waiting:
        op, formula = _waiting.pop()
        register = counter.register_flop_formula(op, get_raw=True)
        register(lambda *args, out_val=None, formula=formula: formula(*args))


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _COUNTER:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)))
        execute = spec.loader.exec_module

        def execute_and_hand_over(module: Any) -> None:
            execute(module)
            _hand_over(module)

        spec.loader.exec_module = execute_and_hand_over
        return spec


_WATCHER = _Watcher()
