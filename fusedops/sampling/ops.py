"""Samples a token from each row of logits."""

import torch
from torch import Tensor

from fusedops.runtime.checks import FLOATS, check_dtype, check_range, check_shape
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register
from fusedops.sampling import reference
from fusedops.sampling.reference import SamplingSettings


def sample(
    logits: Tensor,
    temperature: Tensor,
    min_p: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    keys: Tensor,
) -> Tensor:
    """Sample a token from each row, for the engine. The filters apply in the arguments' order.

    It uses the Gumbel-max trick, with noise from the row's key and the token's id. So a sample
    depends on no other row, and rounding changes it only in a near tie. Ties go to the lower id.
    NaN counts as -inf.

    Args:
        logits: [B, V], with V up to 2 ** 24.
        temperature, min_p, top_p: fp32 [B]. A temperature of 0 is greedy.
        top_k: int32 [B]; below 1 keeps all. None, here or for top_p, saves a filter's launches.
        keys: int32 [B, 2], random bits.

    Returns:
        int32 [B].
    """
    return _sample(logits, SamplingSettings(temperature, min_p, top_k, top_p, keys))


def _check(logits: Tensor, settings: SamplingSettings) -> None:
    check_shape("logits", logits, B=None, V=None)
    check_dtype("logits", logits, FLOATS)
    check_range("the vocabulary", logits.shape[1], 1, 2**24)  # counts are summed in fp32
    for name, tensor in settings._asdict().items():
        if tensor is None:
            continue
        check_shape(name, tensor, B=logits.shape[0], **({"words": 2} if name == "keys" else {}))
        check_dtype(name, tensor, (torch.int32 if name in ("top_k", "keys") else torch.float32,))


_sample = register(
    Op(
        "_sample_tokens",
        reference.sample,
        [Implementation("fusedops.sampling.kernels.sample:sample")],
        fake=lambda logits, settings: logits.new_empty(logits.shape[0], dtype=torch.int32),
        check=_check,
    )
)
