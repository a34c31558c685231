"""Registers ops with torch's dispatcher, and routes each call to the reference or a kernel."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fusedops.runtime import compat
from fusedops.runtime.backends import runs_kernels
from fusedops.runtime.checks import check_types
from fusedops.runtime.gradients import refuse_gradients
from fusedops.runtime.launch import device_facts, launch_sink
from fusedops.runtime.op import Arguments, Op, Result
from fusedops.runtime.precision import is_autocasting
from fusedops.runtime.schema import Signature
from fusedops.runtime.sharding import ShardingRule, register_sharding_rule

OPS: dict[str, Op[..., Any]] = {}

_LIBRARY = torch.library.Library("fusedops", "DEF")
_pending_sharding_rules: list[tuple[Any, Signature, ShardingRule]] = []
_is_trusted = ContextVar("fusedops_trusted_arguments", default=False)


def register(op: Op[Arguments, Result]) -> Callable[Arguments, Result]:
    """Define `op` for every device, and return the function that calls it."""
    signature, dispatch = op.signature, _Dispatch(op)
    _LIBRARY.define(signature.schema(op.name), tags=(torch.Tag.pt2_compliant_tag,))
    packet = getattr(torch.ops.fusedops, op.name)
    overload, result_type = packet.default, signature.result_type
    _LIBRARY.impl(op.name, dispatch.run, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, dispatch.run_without_data, lib=_LIBRARY)
    if op.gradient is not None:
        op.gradient.register(overload, signature, _LIBRARY)
    if op.is_ordered:
        compat.keep_calls_in_order(_LIBRARY, op.name)
    if op.flops is not None:
        register_flop_formula(packet, get_raw=True)(dispatch.count_flops)
    if op.sharding is not None:
        _pending_sharding_rules.append((overload, signature, op.sharding))
    OPS[op.name] = op

    def call(*args: Any) -> Any:
        if compat.is_in_forward_ad():
            raise NotImplementedError(f"{op.name.lstrip('_')} has no forward-mode derivative")
        flat = signature.flatten(args)
        if type(flat[0]).__name__ == "DTensor":
            _register_sharding_rules()
        try:
            result = overload(*flat)
        except RuntimeError:
            # The dispatcher's own account of a wrong type is five lines about a private schema.
            check_types(signature.types, flat)
            raise
        return result if result_type is None else result_type(*result)

    return call  # type: ignore[return-value]


@compat.runs_while_tracing
def _register_sharding_rules() -> None:
    """It waits for the first DTensor, since importing that class takes a third of a second."""
    while _pending_sharding_rules:
        overload, signature, rule = _pending_sharding_rules.pop()
        register_sharding_rule(overload, signature, rule)


@contextlib.contextmanager
def trusted_arguments() -> Iterator[None]:
    """Skip the checks, for a caller that builds its own arguments and has passed them before."""
    token = _is_trusted.set(not _checks_everything())
    try:
        yield
    finally:
        _is_trusted.reset(token)


class _Dispatch:
    """What the dispatcher calls for one op. `flat` is the arguments in the schema's order."""

    def __init__(self, op: Op[..., Any]) -> None:
        self.op, self.signature = op, op.signature
        types = op.signature.types
        self.mutated = [list(types).index(name) for name in op.signature.mutated]
        self.tensors = [
            (index, name, kind == "Tensor?")
            for index, (name, kind) in enumerate(types.items())
            if kind.startswith("Tensor")
        ]

    def run(self, *flat: Any) -> Any:
        args = self.signature.unflatten(flat)
        if not _is_trusted.get():
            self._check(flat, args)
            if self.op.check_values and _can_read_values(flat[0]):
                self.op.check_values(*args)
        if runs_kernels(flat[0].device):
            result = self._launch(flat[0], args)
        else:
            result = self._run_reference(flat[0].device, args)
        if self.mutated:
            # A kernel writes behind autograd's back.
            torch.autograd.graph.increment_version([flat[index] for index in self.mutated])
        return result

    def run_without_data(self, *flat: Any) -> Any:
        args = self.signature.unflatten(flat)
        self._check(flat, args)
        if flat[0].is_meta and launch_sink.get() is not None:
            return self._launch(flat[0], args)
        return self.op.fake(*args)

    def count_flops(self, *flat: Any, out_val: Any = None) -> int:
        assert self.op.flops is not None
        return self.op.flops(*self.signature.unflatten(flat))

    def _launch(self, first: Tensor, args: Sequence[Any]) -> Any:
        return self.op.launcher_for(device_facts(first), args)(*args)

    def _run_reference(self, device: torch.device, args: Sequence[Any]) -> Any:
        if not is_autocasting(device):
            return self.op.reference(*args)
        # The public function has cast the operands, and the reference must accumulate in fp32.
        with torch.autocast(device.type, enabled=False):
            return self.op.reference(*args)

    def _check(self, flat: Sequence[Any], args: Sequence[Any]) -> None:
        first = device = None
        for index, name, is_optional in self.tensors:
            tensor = flat[index]
            if tensor is None:
                if not is_optional:
                    raise TypeError(f"{name} is None, expected a tensor")
            elif device is None:
                first, device = name, tensor.device
            elif tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device}, expected {first}'s {device}")
        if self.op.check is not None:
            self.op.check(*args)
        self._check_no_gradient_is_cut(flat)

    def _check_no_gradient_is_cut(self, flat: Sequence[Any]) -> None:
        if self.op.gradient or not (torch.is_grad_enabled() and compat.any_requires_grad(flat)):
            return
        if self.op.is_backward:
            raise NotImplementedError("fusedops has no second derivatives (create_graph)")
        refuse_gradients(self.op.name, dict(zip(self.signature.types, flat, strict=True)))


def _can_read_values(tensor: Tensor) -> bool:
    if tensor.is_cpu or not _checks_everything():
        return tensor.is_cpu
    # Reading waits for the GPU, which a graph capture forbids.
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _checks_everything() -> bool:
    return os.environ.get("FUSEDOPS_CHECK") == "1"
