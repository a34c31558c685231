"""The Gluon functions whose names differ between the supported versions of Triton."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _first_of(module: Any, *names: str) -> Any:
    return next(getattr(module, name) for name in names if hasattr(module, name))


# The newest name comes first.
sync_warps = _first_of(gl, "barrier", "thread_barrier")
tma_load = _first_of(tma, "async_load", "async_copy_global_to_shared")
cp_async = _first_of(async_copy, "async_load", "async_copy_global_to_shared")
