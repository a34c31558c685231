"""The one way to register an op under `torch.ops.fusedops`."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad

from fusedops.runtime.backends import current_backend, runs_kernels, setting
from fusedops.runtime.checks import check_types
from fusedops.runtime.flops import count_flops_with
from fusedops.runtime.launch import is_current, offline_compiler
from fusedops.runtime.precision import is_autocasting
from fusedops.runtime.replay import Replays

_LIBRARY = torch.library.Library("fusedops", "DEF")
_is_trusted = ContextVar("fusedops_trusted_arguments", default=False)


@dataclass(frozen=True)
class Gradient:
    """An autograd formula, in the form that `torch.library.register_autograd` takes."""

    save: Callable[..., None]
    backward: Callable[..., Any]


@dataclass(frozen=True)
class Op:
    """The parts of an op. Each callable takes the schema's arguments, in order.

    `kernel` names the launcher as "module:function". It is imported on first use, so that the
    package imports quickly, and at all where there is no Triton. `check` sees only metadata;
    `check_values` reads index tensors, so on a GPU it runs only under FUSEDOPS_CHECK=1, outside
    graph captures. An op without a `gradient` refuses inputs that need one. Outputs are fresh,
    contiguous tensors. A compiler keeps the calls of ops that are `is_ordered`, in their order.
    """

    schema: str
    reference: Callable[..., Any]
    kernel: str
    fake: Callable[..., Any]
    check: Callable[..., None] | None = None
    check_values: Callable[..., None] | None = None
    gradient: Gradient | None = None
    is_ordered: bool = False
    is_stateless: bool = True  # its launcher depends on its arguments' metadata alone
    flops: Callable[..., int] | None = None  # of its products, as torch counts them

    @functools.cached_property
    def name(self) -> str:
        return self.schema.partition("(")[0]

    @functools.cached_property
    def launcher(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.kernel)


OPS: dict[str, Op] = {}


def register(op: Op) -> Callable[..., Any]:
    """Define `op` for every device, and return the function that calls it."""
    _LIBRARY.define(op.schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(torch.ops.fusedops, op.name).default
    parameters = overload._schema.arguments
    types = {parameter.name: str(parameter.type) for parameter in parameters}
    mutated = [index for index, parameter in enumerate(parameters) if parameter.is_write]

    replays = Replays(
        ["Tensor" in kind for kind in types.values()], has_products=op.flops is not None
    )
    # Backward's launchers read global settings.
    is_replayable = not op.name.endswith(("_backward", "_grad")) and op.is_stateless

    def run(*args: Any) -> Any:
        if (first := args[0]) is None:
            _check(op, types, args)
        uses_kernels = first.is_cuda if current_backend() == "auto" else runs_kernels(first.device)
        key = None
        if uses_kernels and is_replayable and (op.gradient or not _wants_gradient(args)):
            key = replays.signature(args) if not first.is_cuda or is_current(first) else None
        replay = replays.ready.get(key)
        if replay is None and not _is_trusted.get():
            _check(op, types, args)
        if op.check_values and _can_read_values(first) and not _is_trusted.get():
            op.check_values(*args)
        if replay is not None:
            result = replay(*args)
        else:
            result = _run_on_backend(op, first.device, args)
            if key is not None and runs_kernels(first.device):
                replays.note(key, op.launcher, args)
        if mutated:
            # A kernel writes behind autograd's back.
            torch._C._increment_version([args[index] for index in mutated])
        return result

    def run_without_data(*args: Any) -> Any:
        _check(op, types, args)
        if args[0].is_meta and offline_compiler() is not None:
            return op.launcher(*args)
        return op.fake(*args)

    def call(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            raise NotImplementedError(f"{op.name.lstrip('_')} has no forward-mode derivative")
        try:
            return overload(*args)
        except RuntimeError:
            # The dispatcher's own account of a wrong type is five lines about a private schema.
            check_types(types, args)
            raise

    _LIBRARY.impl(op.name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, run_without_data, lib=_LIBRARY)
    if op.gradient is not None:
        torch.library.register_autograd(
            overload, op.gradient.backward, setup_context=op.gradient.save, lib=_LIBRARY
        )
    if op.is_ordered:
        _LIBRARY._register_effectful_op(f"fusedops::{op.name}", EffectType.ORDERED)
    if op.flops is not None:
        count_flops_with(overload.overloadpacket, op.flops)
    OPS[op.name] = op
    return call


@contextlib.contextmanager
def trusted_arguments() -> Iterator[None]:
    """Skip the checks, for a caller that builds its own arguments and has passed them before."""
    token = _is_trusted.set(not _checks_everything())
    try:
        yield
    finally:
        _is_trusted.reset(token)


def _wants_gradient(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def _can_read_values(tensor: Tensor) -> bool:
    if tensor.is_cpu or not _checks_everything():
        return tensor.is_cpu
    # Reading waits for the GPU, which a graph capture forbids.
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _checks_everything() -> bool:
    return setting("FUSEDOPS_CHECK") == "1"


def gradient_refusal(op_name: str, argument: str) -> NotImplementedError:
    return NotImplementedError(
        f"{op_name.lstrip('_')} has no gradient for {argument}, which requires one: "
        "detach it, or call under torch.no_grad()"
    )


def _check(op: Op, types: dict[str, str], args: Sequence[Any]) -> None:
    would_cut_gradients = op.gradient is None and torch.is_grad_enabled()
    device = None
    for (name, kind), arg in zip(types.items(), args, strict=True):
        if isinstance(arg, Tensor):
            device = device or arg.device
            if arg.device != device:
                first = next(iter(types))
                raise ValueError(f"{name} is on {arg.device}, expected {first}'s {device}")
            if would_cut_gradients and arg.requires_grad:
                if op.name.endswith(("_backward", "_grad")):
                    raise NotImplementedError("fusedops has no second derivatives (create_graph)")
                raise gradient_refusal(op.name, name)
        elif kind == "Tensor":
            raise TypeError(f"{name} is None, expected a tensor")
    if op.check is not None:
        op.check(*args)


def _run_on_backend(op: Op, device: torch.device, args: Sequence[Any]) -> Any:
    if runs_kernels(device):
        return op.launcher(*args)
    if is_autocasting(device):
        # The public function has cast the operands; the reference's sums must stay in fp32.
        with torch.autocast(device.type, enabled=False):
            return op.reference(*args)
    return op.reference(*args)
