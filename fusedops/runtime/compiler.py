"""Compiles our kernels, with the edits that their PTX needs before it is assembled."""

import functools
import hashlib
import inspect
import re
from collections.abc import Sequence
from typing import Any

from fusedops.runtime import compat, proxy_fences


def compile_kernel(kernel: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Compile a kernel for these arguments, or find it in Triton's cache, without launching it.

    The option `rewrite_ptx` is a pattern and its replacement, for an instruction that Triton lacks.
    """
    from triton.runtime import driver

    options = dict(options)
    rewrite = options.pop("rewrite_ptx", None)
    target = driver.active.get_current_target()
    adds_fences = (target.backend, target.arch) == ("cuda", 90) and proxy_fences.are_left_out()
    if rewrite or adds_fences:
        options |= _options_for_edit(rewrite, adds_fences)
    # `kernel.warmup` would replace the tensors, and lose their alignment.
    return kernel.run(*args, grid=(1,), warmup=True, **options)


@functools.cache
def _options_for_edit(rewrite: tuple[str, str] | None, adds_fences: bool) -> dict[str, str]:
    def edit(ptx: str) -> str:
        if rewrite:
            ptx, count = re.subn(*rewrite, ptx)
            if not count:
                raise RuntimeError(f"the kernel's PTX has no {rewrite[0]} to rewrite")
        return proxy_fences.add_proxy_fences(ptx) if adds_fences else ptx

    recipe = repr((rewrite, adds_fences and inspect.getsource(proxy_fences)))
    return compat.ptx_edit_options(hashlib.sha256(recipe.encode()).hexdigest(), edit)
