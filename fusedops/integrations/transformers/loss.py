"""Fuses a causal language model's LM head with its loss, for calls that bring labels."""

import functools
import inspect
import warnings
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from fusedops.integrations.transformers import modules, trl_head
from fusedops.integrations.transformers.deferred_logits import DeferredLogits, linears_of
from fusedops.integrations.transformers.logit_uses import why_logits_are_needed
from fusedops.integrations.transformers.registration import register
from fusedops.runtime.checks import FLOATS
from fusedops.runtime.compat import output_hooks

_HEAD_ATTRIBUTE = "_fusedops_head_name"


def fuse_loss(model: PreTrainedModel, head_name: str) -> str | None:
    """Give a model its fused forward, or return the reason why it has none."""
    if "." in head_name:
        return "it is a part of a larger head"
    if is_deepspeed_zero3_enabled():  # the trainer will partition the weights
        return trl_head.ZERO_3
    if reason := _why_not_fusable(model, model.get_submodule(head_name)):
        return reason
    return _fuse_forward(model, head_name)


def _fuse_forward(model: nn.Module, head_name: str) -> str | None:
    if hasattr(model, _HEAD_ATTRIBUTE):
        return None
    forward = type(model).forward
    if "labels" not in inspect.signature(forward).parameters:
        return "the model takes no labels"
    if reason := why_logits_are_needed(forward, head_name):
        return reason
    own = vars(model).get("forward")
    is_trls = trl_head.is_trls_forward(own)
    if modules.has_foreign_forward(model) and not (is_trls or trl_head.has_our_head(own)):
        return "something else has replaced the model's forward"
    base: Any = type(model)
    modules.set_class(model, _subclass(base, head_name))
    if is_trls:
        model.forward = trl_head.with_our_head(own, _HEAD_ATTRIBUTE)
    return None


def _fuse_reference_model(head_name: str) -> None:
    """A trainer is giving a patched model TRL's head, and its reference model is next."""
    reference = trl_head.reference_model_of_caller()
    if reference is not None and (reason := _fuse_forward(reference, head_name)):
        warnings.warn(f"fusedops leaves the reference model unfused: {reason}", stacklevel=2)


def _why_not_fusable(model: Any, head: Any) -> str | None:
    """What can change after `patch`, and so is also checked at each call."""
    if model.loss_function is not ForCausalLMLoss:
        return "the model's loss_function is not transformers' ForCausalLMLoss"
    linears = linears_of(head)
    reasons = (*map(_why_not_plain_linear, linears), *map(_why_output_is_used, [head, *linears]))
    return next(filter(None, reasons), None)


def _why_output_is_used(head: nn.Module) -> str | None:
    if modules.has_foreign_forward(head):
        return "something else has replaced its forward"
    # FSDP2's hooks only free the weight.
    if any("torch.distributed.fsdp" not in hook.__module__ for hook in output_hooks(head)):
        return "a hook may read or change its logits"
    return None


def _why_not_plain_linear(head: Any) -> str | None:
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return f"it is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    if hasattr(head.weight, "ds_id"):
        return trl_head.ZERO_3
    kind = type(head.weight).__name__
    if kind not in ("Parameter", "Tensor", "DTensor") or head.weight.dtype not in FLOATS:
        return f"its weight is a {kind} of {head.weight.dtype}"
    return None


@functools.cache
def _subclass(base: type[PreTrainedModel], head_name: str) -> type:
    """Subclass `base` under its own names and signature, which transformers and Trainer read."""
    stock_forward, stock_set_attribute = base.forward, cast(Any, base).__setattr__
    labels_index = list(inspect.signature(stock_forward).parameters).index("labels") - 1

    @functools.wraps(stock_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[labels_index] if len(args) > labels_index else kwargs.get("labels")
        # An evaluation loop, such as Trainer's, passes labels and still reads the logits.
        is_evaluating = not (self.training or torch.is_grad_enabled())
        # A wrapper, such as a trainer's, may still hold this function after `unpatch`.
        if labels is None or is_evaluating or not hasattr(self, _HEAD_ATTRIBUTE):
            return stock_forward(self, *args, **kwargs)
        if reason := _why_not_fusable(self, getattr(self, head_name)):
            warnings.warn(f"fusedops leaves {head_name} unfused: {reason}", stacklevel=2)
            return stock_forward(self, *args, **kwargs)
        return _without_logits(stock_forward(_DeferringModel(self, head_name), *args, **kwargs))

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name == "forward" and trl_head.is_trls_forward(value):
            value = trl_head.with_our_head(value, _HEAD_ATTRIBUTE)
            _fuse_reference_model(head_name)
        stock_set_attribute(self, name, value)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank_instance, (base, head_name), self.__getstate__()

    modules.mark_fused(forward)
    members = {"forward": forward, "__reduce_ex__": reduce, _HEAD_ATTRIBUTE: head_name}
    members |= {"__setattr__": set_attribute, "__module__": base.__module__}
    return type(base.__name__, (base,), members)


def _blank_instance(base: Any, head_name: str) -> Any:
    """Pickled models name this function, so it keeps its name."""
    register()  # the config that is unpickled beside this names the implementation
    return object.__new__(_subclass(base, head_name))


class _DeferringHead:
    def __init__(self, head: nn.Linear) -> None:
        self._head = head

    def __call__(self, x: Tensor) -> DeferredLogits:
        return DeferredLogits(self._head, x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


class _DeferringModel:
    """The `self` of one call of the model's own forward, with another head and loss function."""

    def __init__(self, model: PreTrainedModel, head_name: str) -> None:
        object.__setattr__(self, "_model", model)
        object.__setattr__(self, "_head_name", head_name)

    def __getattr__(self, name: str) -> Any:
        if name == "loss_function":
            return _causal_lm_loss
        value = getattr(self._model, name)
        return _DeferringHead(value) if name == self._head_name else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)


def _causal_lm_loss(
    logits: DeferredLogits | Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, except that with no label to score it gives 0, not NaN."""
    if not isinstance(logits, DeferredLogits):
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
        )
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    total = logits.summed_loss(shift_labels, ignore_index).float()
    count = num_items_in_batch
    if count is None:
        count = (shift_labels != ignore_index).sum()
    if isinstance(count, Tensor):
        return total / torch.where(count == 0, 1, count).to(total.device)
    return total / (count or 1)


def _without_logits(output: Any) -> Any:
    def dropped(value: Any) -> Any:
        return None if isinstance(value, DeferredLogits) else value

    if isinstance(output, ModelOutput):
        return type(output)(**{name: dropped(value) for name, value in output.items()})
    return tuple(map(dropped, output))
