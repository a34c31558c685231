"""Autograd formulas that take and return their tensors by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops.runtime import compat
from fusedops.runtime.schema import Signature, flatten, groups_of, unflatten

# Gradients by the name of the op's argument.
Grads = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class Gradient:
    """An op's autograd formula.

    `save(result, *arguments)` returns a tuple of what backward needs: tensors, plain values and
    NamedTuples of both. `backward(*saved, *grad_outputs, needed)` returns `Grads`, where `needed`
    is the set of the arguments that want one.
    """

    save: Callable[..., tuple[Any, ...]]
    backward: Callable[..., Grads]
    num_outputs: int | None = None  # how many of the first results are differentiable; all if None

    def register(self, overload: Any, signature: Signature, library: torch.library.Library) -> None:
        """`torch.library.register_autograd` does the same, but at every call it searches the schema
        for default values, which for attention takes as long as all else that the host does.
        """

        def forward(ctx: Any, keyset: Any, *inputs: Any) -> Any:
            output = compat.call_below_autograd(overload, keyset, inputs)
            outputs = output if isinstance(output, tuple | list) else (output,)
            if self.num_outputs is not None:
                ctx.mark_non_differentiable(*outputs[self.num_outputs :])
            # Autograd's own zeros would never be DTensors, and would be made for those outputs too.
            ctx.set_materialize_grads(False)
            ctx.output_types = [(out.shape, out.dtype) for out in outputs[: self.num_outputs]]
            result = output if signature.result_type is None else signature.result_type(*output)
            _save(ctx, self.save(result, *signature.unflatten(inputs)))
            return output

        def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
            grad_outputs = grad_outputs[: self.num_outputs]
            flags = zip(signature.types, ctx.needs_input_grad[1:], strict=True)
            needed = {name for name, is_needed in flags if is_needed}
            given = next((grad for grad in grad_outputs if grad is not None), None)
            if given is None:
                return (None,) * len(ctx.needs_input_grad)
            filled = (
                given.new_zeros(shape, dtype=dtype) if grad is None else grad
                for grad, (shape, dtype) in zip(grad_outputs, ctx.output_types, strict=True)
            )
            grads = self.backward(*_saved(ctx), *filled, needed)
            return None, *[grads[name] if name in needed else None for name in signature.types]

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        class_name = overload.name().replace("::", "_")  # which profiles show
        function: Any = type(class_name, (torch.autograd.Function,), methods)

        def with_autograd(keyset: Any, *inputs: Any) -> Any:
            if torch.is_grad_enabled() and compat.any_requires_grad(inputs):
                return function.apply(keyset, *inputs)
            return compat.call_below_autograd(overload, keyset, inputs)

        library.impl(overload, with_autograd, "Autograd", with_keyset=True)


def refuse_gradients(op_name: str, tensors: Mapping[str, Any]) -> None:
    """Raise if any of these arguments, for which the op has no gradient, requires one."""
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            raise NotImplementedError(
                f"{op_name.lstrip('_')} has no gradient for {name}, which requires one: "
                "detach it, or call under torch.no_grad()"
            )


def _save(ctx: Any, values: tuple[Any, ...]) -> None:
    """Tensors go through `save_for_backward`, where checkpointing and offloading find them."""
    ctx.groups = groups_of(values)
    flat = flatten(values, ctx.groups)
    tensors = [value if isinstance(value, Tensor) else None for value in flat]
    ctx.save_for_backward(*tensors)
    pairs = zip(tensors, flat, strict=True)
    ctx.plain_values = [value if tensor is None else None for tensor, value in pairs]


def _saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.plain_values, strict=True)
    return unflatten([plain if tensor is None else tensor for tensor, plain in pairs], ctx.groups)
