"""The precision that ops compute in."""

import torch
from torch import Tensor

from fusedops.runtime import compat
from fusedops.runtime.checks import FLOATS


def widen(tensor: Tensor) -> Tensor:
    """Cast to the fp32 that references accumulate in. float64 stays, for the tests."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def is_autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def autocast(tensor: Tensor) -> Tensor:
    """Cast a GEMM operand as `F.linear` would."""
    if not compat.is_any_autocast_enabled():
        return tensor
    # What is no tensor passes through, for the op to name.
    if isinstance(tensor, Tensor) and tensor.dtype in FLOATS and is_autocasting(tensor.device):
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def dot_precision(dtype: torch.dtype) -> str:
    """`tl.dot`'s `input_precision`, whose own default would round fp32 operands to TF32."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and torch.version.hip is None else "ieee"
