"""Stands in for an LM head's logits, from the head to the model's loss function.

A model's own forward then runs unchanged, router losses and all. Its scaling and softcap of the
logits are recorded, and become arguments of the fused op.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedops.loss.ops import linear_cross_entropy
from fusedops.runtime.compat import has_forward_pre_hooks


class DeferredLogits:
    """``scale * tanh(tanh_scale * head(x))``, or with no `tanh_scale`, ``scale * head(x)``.

    An operation that doesn't fit that form computes the logits, and gives a plain tensor.
    """

    def __init__(
        self, head: nn.Linear, x: Tensor, scale: float = 1.0, tanh_scale: float | None = None
    ) -> None:
        self.head, self.x, self.scale, self.tanh_scale = head, x, scale, tanh_scale

    def __mul__(self, factor: Any) -> "DeferredLogits | Tensor":
        if isinstance(factor, int | float) and factor > 0:
            return DeferredLogits(self.head, self.x, self.scale * factor, self.tanh_scale)
        return self.compute() * factor

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "DeferredLogits | Tensor":
        return self * (1 / divisor)

    def tanh(self) -> "DeferredLogits | Tensor":
        if self.tanh_scale is None:
            return DeferredLogits(self.head, self.x, 1.0, self.scale)
        return self.compute().tanh()

    def contiguous(self) -> "DeferredLogits":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is torch.tanh:
            return args[0].tanh()
        args = [each.compute() if isinstance(each, DeferredLogits) else each for each in args]
        return function(*args, **(kwargs or {}))

    def compute(self) -> Tensor:
        logits = self.head(self.x)
        if self.tanh_scale is not None:
            logits = torch.tanh(logits * self.tanh_scale)
        return logits * self.scale

    def summed_loss(self, targets: Tensor, ignore_index: int) -> Tensor:
        """The sum of the cross-entropy of `targets`, which has one for every row of `x`."""

        def loss(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            softcap = None if self.tanh_scale is None else 1 / self.tanh_scale
            return linear_cross_entropy(
                x, weight, targets.to(x.device).reshape(x.shape[:-1]), bias=bias, softcap=softcap,
                temperature=(softcap or 1.0) / self.scale, ignore_index=ignore_index,
                reduction="sum",
            )  # fmt: skip

        return in_place_of_linear(self.head, self.x, loss)

    # Last, since it hides the built-in from the annotations above.
    def float(self) -> "DeferredLogits":
        return self


def linears_of(head: Any) -> list[Any]:
    """The head, or under PEFT's `modules_to_save` it and its trained copies, of which one runs."""
    is_wrapper = type(head).__name__.endswith("ModulesToSaveWrapper")
    return [head.original_module, *head.modules_to_save.values()] if is_wrapper else [head]


def in_place_of_linear(head: nn.Linear, x: Tensor, function: Callable[..., Any]) -> Any:
    """Return ``function(x, weight, bias)``, with the weight and bias that `head(x)` would use."""
    is_plain = type(head).forward is nn.Linear.forward and "forward" not in vars(head)
    if is_plain and not has_forward_pre_hooks(head):
        return function(x, head.weight, head.bias)
    # Under FSDP2 or accelerate, the weight is whole and on its device only inside the call.
    with _InPlaceOfLinear(function) as mode:
        head(x)
    # Not the call's own result, which FSDP2 rounds to its `output_dtype`.
    return mode.result


class _InPlaceOfLinear(TorchFunctionMode):
    result: Any = None

    def __init__(self, replacement: Any) -> None:
        super().__init__()
        self.replacement = replacement

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.linear:
            return function(*args, **(kwargs or {}))
        self.result = self.replacement(*args, **(kwargs or {}))
        return self.result
