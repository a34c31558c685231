"""Gives TRL's trainers our LM head.

TRL's `add_fused_lm_head` replaces a model's forward with one that runs the backbone, and then an
autograd function of TRL's for the log-probabilities. A patched model gets a copy of that forward
which calls our op instead. TRL's module is not changed, so other models keep TRL's head.
"""

import functools
import importlib
import inspect
import sys
import warnings
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fusedops.integrations.transformers.deferred_logits import in_place_of_linear, linears_of
from fusedops.loss.call import LossCall
from fusedops.loss.ops import linear_scores
from fusedops.runtime.checks import FLOATS
from fusedops.runtime.precision import is_autocasting

ZERO_3 = "DeepSpeed ZeRO-3 frees the head's weight before backward"
_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PARAMETERS = (
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs", "support_ids", "score_ids"),
)


def why_unsupported() -> str | None:
    """Return the reason why the TRL that has been imported can't use our head."""
    if sys.modules.get("trl") is None:
        return None
    module = importlib.import_module(_MODULE)  # `import trl` alone loads none of its modules
    forward = getattr(getattr(module, _FUNCTION, None), "forward", None)
    if forward is None or tuple(inspect.signature(forward).parameters) != _PARAMETERS:
        return "this version of TRL computes its own log-probabilities; fusedops knows 1.20's head"
    return None


def is_trls_forward(forward: object) -> bool:
    function = getattr(forward, "__func__", None)
    if not isinstance(function, FunctionType) or function.__globals__.get("__name__") != _MODULE:
        return False
    return function.__code__.co_name == "_fused_forward"


def has_our_head(forward: object) -> bool:
    function = getattr(forward, "__func__", None)
    return function is not None and getattr(function, "with_our_head", None) is function


def reference_model_of_caller() -> nn.Module | None:
    """The reference model of the TRL trainer that is being made, if there is one.

    A trainer loads it by itself, so `patch` never sees it, and hands it only to TRL's own code.
    """
    frame = inspect.currentframe()
    while frame is not None:
        is_trl = frame.f_globals.get("__name__", "").startswith("trl.")
        if is_trl and frame.f_code.co_name == "__init__":
            return getattr(frame.f_locals.get("self"), "ref_model", None)
        frame = frame.f_back
    return None


def with_our_head(forward: Any, patched_attribute: str) -> Any:
    """TRL's bound `forward`, with our head for as long as the model has `patched_attribute`."""
    stock = forward.__func__
    if reason := why_unsupported():
        _warn(reason)
        return forward
    # Without `__name__`, by which torch.compile would look the globals up in TRL's module.
    names = {name: value for name, value in stock.__globals__.items() if name != "__name__"}
    names[_FUNCTION] = _LogProbFunction
    ours = FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
    ours.__kwdefaults__ = stock.__kwdefaults__

    @functools.wraps(stock)
    def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head") or not hasattr(self, patched_attribute):
            return stock(self, *args, **kwargs)
        head = self.get_output_embeddings()
        if reason := _why_not_now(head, kwargs):
            _warn(reason)
            return stock(self, *args, **kwargs)
        return ours(_WithShardedHead(self) if _is_sharded_alone(head) else self, *args, **kwargs)

    choose.with_our_head = choose  # type: ignore[attr-defined]
    return MethodType(choose, forward.__self__)


def _why_not_now(head: Any, kwargs: dict[str, Any]) -> str | None:
    if kwargs.get("support_ids") is not None or kwargs.get("score_ids") is not None:
        return "it is asked for a softmax over the sampler's tokens, or for several tokens' scores"
    if hasattr(head.weight, "ds_id"):
        return ZERO_3
    return None if head.weight.dtype in FLOATS else f"its weight is {head.weight.dtype}"


def _is_sharded_alone(head: nn.Module) -> bool:
    is_plain = all(type(each).forward is nn.Linear.forward for each in linears_of(head))
    return is_plain and any(isinstance(each, FSDPModule) for each in head.modules())


def _warn(reason: str) -> None:
    warnings.warn(f"fusedops leaves TRL its own LM head: {reason}", stacklevel=3)


class _ShardedWeight:
    """Stands in for the weight of a head that FSDP2 shards on its own, and gathers when called.

    TRL would gather it with `full_tensor`, whose backward keeps only this rank's gradient.
    """

    def __init__(self, head: nn.Linear, device: torch.device) -> None:
        self.head, self.device = head, device


class _WithShardedHead:
    """The `self` of one call of TRL's forward."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def get_output_embeddings(self) -> SimpleNamespace:
        head = self._model.get_output_embeddings()
        # Not the weight's own device, which is the CPU if FSDP2 offloads it.
        mesh = getattr(head.weight, "device_mesh", None)
        device = head.weight.device if mesh is None else torch.device(mesh.device_type)
        return SimpleNamespace(weight=_ShardedWeight(head, device), bias=None)


class _LogProbFunction:
    """Has the arguments and results of TRL's `ChunkedLogProbFunction`."""

    @staticmethod
    def apply(
        hidden: Tensor,
        weight: Tensor | _ShardedWeight,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        softcap: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: None,
        score_ids: None,
    ) -> tuple[Tensor | None, ...]:
        def score(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Any, ...]:
            if not is_autocasting(x.device):  # TRL then computes in the hidden states' dtype
                x, weight = x.to(hidden.dtype), weight.to(hidden.dtype)
                bias = None if bias is None else bias.to(hidden.dtype)
            return _scores(x, weight, bias, targets, temperature, softcap, logit_scale, outputs)

        if isinstance(weight, _ShardedWeight):
            return in_place_of_linear(weight.head, hidden, score)
        return score(hidden, weight, bias)


def _scores(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    softcap: float | None,
    scale: float,
    outputs: tuple[str, ...],
) -> tuple[Tensor | None, ...]:
    if scale <= 0:
        x, bias, scale = x * scale, None if bias is None else bias * scale, 1.0
    # TRL scales the logits before their softcap, and our op after it.
    call = LossCall(
        targets, bias, None if softcap is None else softcap / scale, temperature / scale, -100,
        "entropy" in outputs, "mean_logits" in outputs, "is_top1" in outputs,
    )  # fmt: skip
    scores, log_sum_sq_probs = linear_scores(x, weight, call), None
    if "log_sum_sq_probs" in outputs:
        # Squared probabilities are those of half the temperature, up to their sum.
        halved = LossCall(targets, bias, call.softcap, call.temperature / 2, -100, False, False)
        with torch.no_grad():
            log_sum_sq_probs = linear_scores(x, weight, halved).lse - 2 * scores.lse
    return (
        scores.logprobs,
        scores.entropy if call.with_entropy else None,
        log_sum_sq_probs,
        scores.mean_logit.detach() if call.with_mean_logit else None,
        scores.is_top1 if call.with_top1 else None,
        None,
    )
