"""The definition of an op: its reference, its implementations and its checks."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from fusedops.runtime.devices import INTERPRETER, DeviceFacts
from fusedops.runtime.gradients import Gradient
from fusedops.runtime.schema import Signature
from fusedops.runtime.sharding import ShardingRule

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Implementation:
    """One way to run an op with Triton kernels."""

    # As "module:function". It is imported on first use, so that fusedops imports without Triton.
    launcher: str
    # Takes the GPU's `DeviceFacts` and the op's arguments. None supports every call.
    supports: Callable[..., bool] | None = None
    is_interpretable: bool = True  # False for Gluon and inline PTX

    def load(self) -> Callable[..., Any]:
        return _resolve(self.launcher)


_resolve = functools.cache(pkgutil.resolve_name)


@dataclass(frozen=True)
class Op(Generic[Arguments, Result]):
    """An op under `torch.ops.fusedops`. A name that starts with an underscore is private.

    The reference's type annotations are the op's schema, and every other function here takes the
    reference's parameters. Results are fresh, contiguous tensors.
    """

    name: str
    reference: Callable[Arguments, Result]
    # In order of preference. The first that supports a call runs it.
    implementations: Sequence[Implementation]
    fake: Callable[Arguments, Result]  # allocates the results, for torch.compile
    check: Callable[Arguments, None] | None = None  # sees only shapes, dtypes and plain values
    # Reads index tensors, so on a GPU it runs only under FUSEDOPS_CHECK=1, outside graph captures.
    check_values: Callable[Arguments, None] | None = None
    flops: Callable[Arguments, int] | None = None  # of its GEMMs, as torch counts them
    gradient: Gradient | None = None  # without one, the op refuses inputs that need one
    sharding: ShardingRule | None = None  # without one, the op refuses DTensors
    is_backward: bool = False  # it computes another op's gradients
    is_ordered: bool = False  # a compiler must keep all its calls, in their order

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self.reference)

    def launcher_for(self, facts: DeviceFacts, args: Sequence[Any]) -> Callable[..., Any]:
        is_interpreted = facts.name == INTERPRETER.name
        for implementation in self.implementations:
            if is_interpreted and not implementation.is_interpretable:
                continue
            if implementation.supports is None or implementation.supports(facts, *args):
                return implementation.load()
        raise NotImplementedError(
            f"{self.name.lstrip('_')} has no kernel for these arguments on {facts.name}"
        )
