"""Gives torch the simulated device when a process first imports it."""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from gpusim import native
from gpusim.cards import Card


def activate() -> None:
    if card := native.simulated_card():
        sys.meta_path.insert(0, _TorchFinder(card))


class _TorchFinder(importlib.abc.MetaPathFinder):
    def __init__(self, card: Card) -> None:
        self.card = card

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec is None:
            return None
        import_torch = spec.loader.exec_module

        def import_with_device(module: ModuleType) -> None:
            native.load(self.card)
            import_torch(module)
            from gpusim import collectives, torch_cuda

            torch_cuda.install(self.card)
            collectives.install()

        spec.loader.exec_module = import_with_device
        return spec
