"""Chooses the device and the dtype that a model runs in."""

import warnings

import torch

from fusedops.runtime.checks import FLOATS, check_choice
from fusedops.runtime.readiness import why_gpu_is_unused, why_no_gpu

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


def choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if reason := why_gpu_is_unused():
            warnings.warn(f"using the CPU, as torch can't use the GPU: {reason}", stacklevel=2)
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device is {device!r}, expected 'auto', 'cpu' or 'cuda[:N]'") from None
    if chosen.type == "cpu":
        return chosen
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = (
        torch.accelerator.device_count() if accelerator and accelerator.type == chosen.type else 0
    )
    if (chosen.index or 0) >= count:
        reason = why_no_gpu() if chosen.type == "cuda" else None
        raise ValueError(
            f"device is {device!r}, and this machine has {count} such devices"
            + (f": {reason}" if reason else "")
        )
    return chosen


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """Return the named dtype, or None for "auto"."""
    check_choice("dtype", dtype, FLOATS if isinstance(dtype, torch.dtype) else ("auto", *_DTYPES))
    return dtype if isinstance(dtype, torch.dtype) else _DTYPES.get(dtype)


def auto_dtype(stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    if device.type != "cpu":
        return stored if stored is not None and stored in FLOATS else torch.float32
    # Decoding is bound by reading weights, so bf16 wins, but only where the CPU multiplies it.
    features = torch.cpu.get_capabilities()
    has_bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if stored == torch.bfloat16 and has_bf16 else torch.float32
