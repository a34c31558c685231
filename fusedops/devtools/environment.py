"""The versions that a report or a measurement should name."""

import importlib
import platform

import torch

_MODULES = ("fusedops", "torch", "triton", "transformers")


def versions() -> dict[str, str | None]:
    found = {name: _version(name) for name in _MODULES}
    return found | {
        "cuda": torch.version.cuda or torch.version.hip,
        "python": platform.python_version(),
    }


def _version(module: str) -> str | None:
    """From the module, which may be a checkout or stand ahead of the installed one."""
    try:
        return str(importlib.import_module(module).__version__)
    except ImportError:
        return None
