"""Draws a token from each row of logits."""

import torch
from torch import Tensor

from fusedops.runtime.checks import FLOATS, check_dtype, check_range, check_shape
from fusedops.runtime.registry import Op, register
from fusedops.sampling import reference


def sample(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, keys: Tensor
) -> Tensor:
    """For the engine. The filters apply in the order of the arguments, each to what the last left.

    The kept tokens race, each with noise from the row's key and its own id (the Gumbel-max trick).
    So a draw depends on no other row, and rounding changes it only in a photo finish. Ties go to
    the lower id. NaN counts as -inf.

    Args:
        logits: [B, V], with V up to 2 ** 24.
        temperature, min_p, top_p: fp32 [B]. A temperature of 0 is greedy.
        top_k: int32 [B]; below 1 keeps all.
        keys: int32 [B, 2], random bits.

    Returns:
        int32 [B].
    """
    return _sample(logits, temperature, min_p, top_k, top_p, keys)


def _check(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, keys: Tensor
) -> None:
    check_shape("logits", logits, B=None, V=None)
    check_dtype("logits", logits, FLOATS)
    check_range("the vocabulary", logits.shape[1], 1, 2**24)  # counts are summed in fp32
    settings = {"temperature": temperature, "min_p": min_p, "top_k": top_k, "top_p": top_p}
    for name, tensor in settings.items():
        check_shape(name, tensor, B=logits.shape[0])
        check_dtype(name, tensor, (torch.int32 if name == "top_k" else torch.float32,))
    check_shape("keys", keys, B=logits.shape[0], words=2)
    check_dtype("keys", keys, (torch.int32,))


_sample = register(
    Op(
        "_sample(Tensor logits, Tensor temperature, Tensor min_p, Tensor top_k, Tensor top_p,"
        " Tensor keys) -> Tensor",
        reference=reference.sample,
        kernel="fusedops.sampling.kernels.sample:sample",
        fake=lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.int32),
        check=_check,
    )
)
