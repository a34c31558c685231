"""The LM head with its loss: against plain and compiled PyTorch, and Liger."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from bench.case import Case, Settings
from bench.cases.peers import compiled, need_gpu, on_tensors
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import LLAMA_3_8B, QWEN3_30B_A3B, ModelShape
from fusedops.devtools.timing import Call
from fusedops.devtools.workloads import with_backward

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

# The peers round their logits to bf16, and some also sum gradients in it.
_PEER_TOLERANCE = 0.15


def cases(settings: Settings) -> Iterator[Case]:
    peers: dict[str, Loss] = {
        "torch": _cross_entropy,
        "torch.compile": compiled(_cross_entropy),
        "liger": _liger,
    }
    for model in settings.models(LLAMA_3_8B, QWEN3_30B_A3B):
        for form, gemms, ignored_share in (
            ("train", 3, 0.0),
            ("frozen-head", 2, 0.0),
            ("half-ignored", 3, 0.5),
        ):
            sizes = (8192, 1024, 16384) if form == "train" else (8192,)
            for tokens in settings.sizes(*sizes):
                # Liger counts the tokens on the host, so no graph can hold it.
                step = partial(_step, form == "frozen-head")
                yield Case(
                    f"linear_cross_entropy/{model.name}/{form}",
                    tokens,
                    partial(_inputs, model, tokens, ignored_share),
                    partial(step, fusedops.linear_cross_entropy),
                    {name: partial(step, peer) for name, peer in peers.items()},
                    flops=int(2 * gemms * tokens * (1 - ignored_share))
                    * model.hidden
                    * model.vocab,
                    peer_tolerance=_PEER_TOLERANCE,
                    on_host=True,
                    is_compared=True,
                )
        for tokens in settings.sizes(8192):
            yield Case(
                f"linear_logprobs/{model.name}/forward",
                tokens,
                partial(_inputs, model, tokens, 0.0),
                on_tensors(fusedops.linear_logprobs),
                {"torch": on_tensors(_logprobs), "torch.compile": on_tensors(compiled(_logprobs))},
                flops=2 * tokens * model.hidden * model.vocab,
            )


def _inputs(model: ModelShape, tokens: int, ignored_share: float, make: Inputs) -> list[Tensor]:
    x, weight = make.normal(tokens, model.hidden), make.weight(model.vocab, model.hidden)
    return [x, weight, make.targets(tokens, model.vocab, ignored_share)]


def _step(is_frozen: bool, loss: Loss, inputs: list[Tensor]) -> Call:
    """Forward and backward, to the end of the device's work."""
    x, weight, targets = (tensor.detach() for tensor in inputs)
    if is_frozen:
        train = with_backward(lambda x: loss(x, weight, targets), x)
    else:
        train = with_backward(lambda x, weight: loss(x, weight, targets), x, weight)

    def call() -> object:
        result = train()
        if x.is_cuda:
            torch.cuda.synchronize()
        return result

    return call


def _cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), targets)


def _logprobs(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(x, weight).float(), targets, reduction="none")


def _liger(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    need_gpu(x)
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(x, weight, targets)
