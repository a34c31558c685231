"""Every private name of torch and Triton that fusedops uses. An upgrade breaks here first."""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad
from torch.utils import _pytree

pytree = _pytree

# Imported on first use, as `compat.TensorHandle`, since Triton may be missing.
_TRITON_NAMES = {
    "ir": "triton._C.libtriton:ir",
    "mangle_type": "triton.runtime.jit:mangle_type",
    "TritonSemantic": "triton.language.semantic:TritonSemantic",
    "InterpretedFunction": "triton.runtime.interpreter:InterpretedFunction",
    "InterpreterBuilder": "triton.runtime.interpreter:InterpreterBuilder",
    "TensorHandle": "triton.runtime.interpreter:TensorHandle",
    "numpy_dtype": "triton.runtime.interpreter:_get_np_dtype",
    "patch_language_core": "triton.runtime.interpreter:_patch_lang_core",
    "patch_language_tensor": "triton.runtime.interpreter:_patch_lang_tensor",
}


def home_of(name: str) -> tuple[Any, str]:
    """The module that holds one of these Triton names, and what it is called there."""
    module, _, attribute = _TRITON_NAMES[name].partition(":")
    return pkgutil.resolve_name(module), attribute


def __getattr__(name: str) -> Any:
    if name not in _TRITON_NAMES:
        raise AttributeError(name)
    return pkgutil.resolve_name(_TRITON_NAMES[name])


_ptx_edits: dict[str, Callable[[str], str]] = {}


def ptx_edit_options(name: str, edit: Callable[[str], str]) -> dict[str, str]:
    """Compile options under which Triton passes a kernel's PTX through `edit` before `ptxas`.

    `name` becomes part of the binary's key in Triton's cache, so it must change if `edit` does.
    """
    _watch_ptx_stage()
    # Triton hashes this option, and otherwise ignores a value that has no IR's file extension.
    marker = f"fusedops-{name}"
    _ptx_edits[marker] = edit
    return {"ir_override": marker}


@functools.cache
def _watch_ptx_stage() -> None:
    """Triton's public hook on its stages would change every other kernel's key in the cache."""
    backend = pkgutil.resolve_name("triton.backends.nvidia.compiler:CUDABackend")
    make_ptx = backend.make_ptx

    @functools.wraps(make_ptx)
    def make_and_edit_ptx(self: Any, source: Any, metadata: Any, *args: Any) -> str:
        ptx = make_ptx(self, source, metadata, *args)
        edit = _ptx_edits.get(metadata.get("ir_override"))
        return edit(ptx) if edit else ptx

    backend.make_ptx = make_and_edit_ptx


def argument_binder(kernel: Any, gpu: int) -> Callable[..., Any]:
    """Triton's function from a launch's arguments to their values by name, their specialisation,
    and the compile options among them.
    """
    return kernel.device_caches[gpu][-1]


def direct_launcher(compiled: Any) -> Callable[..., None]:
    """Load a binary. This is `compiled[grid]`, less what it prepares for absent profilers."""
    from triton.knobs import runtime

    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def launcher(grid: tuple[int, ...], stream: int, args: Iterable[Any]) -> None:
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            compiled[grid](*args, stream=stream)
        else:
            run(*grid, stream, function, metadata, None, None, None, *args)

    return launcher


def swap_triton_driver(new_driver: Any) -> Any:
    """Make a driver the active one, and return the one before, or None if there was none yet."""
    from triton.runtime import driver

    previous = driver._active  # reading `driver.active` raises without a GPU
    driver.set_active(new_driver)
    return previous


def current_gpu() -> int:
    """`torch.cuda.current_device()`, without its check that CUDA is initialised."""
    return torch._C._cuda_getDevice()


def current_raw_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def any_requires_grad(args: Sequence[Any]) -> bool:
    return torch._C._any_requires_grad(*args)


def call_below_autograd(overload: Any, keyset: Any, args: Sequence[Any]) -> Any:
    """From an op's autograd kernel, pass the call on to the rest of the dispatcher."""
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keyset & torch._C._after_autograd_keyset, *args)


def is_any_autocast_enabled() -> bool:
    # The first knows every device but Apple's.
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def keep_calls_in_order(library: torch.library.Library, op_name: str) -> None:
    """Stop compilers from dropping or reordering an op's calls."""
    library._register_effectful_op(f"{library.ns}::{op_name}", EffectType.ORDERED)


def mark_static_address(tensor: Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)


def runs_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """`torch.compiler.assume_constant_result`, which would import all of dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_traced(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.compiler.disable`, which imports dynamo only at the first call."""
    return torch._disable_dynamo(function)


def register_sharding(overload: Any, strategies: Callable[..., Any]) -> None:
    from torch.distributed.tensor import DTensor, experimental
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo

    experimental.register_sharding(overload)(strategies)
    # Otherwise DTensor's cache would take calls that differ in a flag or a None to be the same.
    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.op_to_schema_info[overload] = RuntimeSchemaInfo(static_argnum=0)


def empty_symmetric(nbytes: int, device: torch.device) -> Tensor:
    """Allocate bytes that other GPUs can map."""
    from torch.distributed._symmetric_memory import _SymmetricMemory

    # Not from symmetric_memory.empty's pool, which skips the rendezvous for a block that it reuses.
    # A rank that reused one would leave the others waiting.
    return _SymmetricMemory.empty_strided_p2p((nbytes,), (1,), torch.uint8, device)


def rendezvous_symmetric(own: Tensor, group: Any) -> Any:
    """Map every rank's `empty_symmetric` memory, and return torch's handle to it."""
    from torch.distributed._symmetric_memory import rendezvous

    return rendezvous(own, group)


def cpu_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """`scaled_dot_product_attention` on CPU, and the log-sum-exp that it doesn't return."""
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return attend(q, k, v, attn_mask=mask, is_causal=causal, scale=scale)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether this CPU runs `onednn_linear` in `dtype`."""
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (torch.backends.mkldnn.is_available() and has_avx):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32


def onednn_pack(weight: Tensor) -> Tensor:
    """Pack a weight once for oneDNN, as inductor packs frozen weights."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 1)


def onednn_linear(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def assert_async(condition: Tensor, message: str) -> None:
    """Assert on the device, with no host sync and no graph break."""
    torch._assert_async(condition, message)


def tensor_version(tensor: Tensor) -> int:
    """Count the in-place writes to a tensor. Inference tensors keep no count, and give -1."""
    return -1 if tensor.is_inference() else tensor._version


def data_dependent_size(minimum: int) -> torch.SymInt:
    """Make a size that is known only at run time, inside a custom op's fake implementation."""
    # The public `new_dynamic_size` breaks the graph, unless the user compiles with fullgraph=True.
    size = torch.library.get_ctx()._shape_env.create_unbacked_symint()
    torch._check(size >= minimum)
    return size


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    return len(module._forward_pre_hooks) > 0


def output_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """A module's hooks that are given its output, or that output's gradient."""
    tables = module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]
