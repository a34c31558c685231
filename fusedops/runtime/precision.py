"""The precision that ops compute in."""

import torch
from torch import Tensor

from fusedops.runtime.checks import FLOATS


def widen(tensor: Tensor) -> Tensor:
    """The fp32 that references sum in. float64 stays, so that tests can use them as the truth."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def is_autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def autocast(tensor: Tensor) -> Tensor:
    """Cast an operand of a product as `F.linear` would."""
    # The first knows every device but Apple's.
    if not (torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")):
        return tensor
    # What is no tensor passes through, for the op to name.
    if isinstance(tensor, Tensor) and tensor.dtype in FLOATS and is_autocasting(tensor.device):
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def dot_precision(dtype: torch.dtype) -> str:
    """`tl.dot`'s `input_precision`, whose own default would round fp32 operands to TF32."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and torch.version.hip is None else "ieee"
