"""The accuracy rule, and small helpers that the tests share."""

import contextlib
import importlib.util

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
every_fp8 = pytest.mark.parametrize(
    "fp8",
    [torch.float8_e5m2]
    + [torch.float8_e4m3fn] * (DEVICE == "cpu" or torch.cuda.get_device_capability() >= (8, 9)),
    ids=lambda dtype: str(dtype)[6:],
)
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def randn(*shape, dtype=torch.float32, std=1.0, device=DEVICE):
    """Drawn on the CPU, so that both machines test the same numbers."""
    return (torch.randn(shape) * std).to(device, dtype)


def ints(values, dtype=torch.int32, device=DEVICE):
    return torch.tensor(values, dtype=dtype, device=device)


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def assert_accurate(result, plain, exact, factor=2, label="result"):
    """The largest error is at most `factor` times plain PyTorch's, plus one rounding step."""
    assert (result.shape, result.dtype) == (plain.shape, plain.dtype), label
    finite = exact.isfinite()
    torch.testing.assert_close(result[~finite].double(), exact[~finite].double(), msg=label)
    if not finite.any():
        return
    result, plain, exact = result[finite], plain[finite], exact[finite].double()
    error, plain_error = ((x.double() - exact).abs().max().item() for x in (result, plain))
    step = torch.finfo(result.dtype).eps * exact.abs().max().item()
    assert error <= factor * plain_error + step, (
        f"{label}: {error=:.3g} {plain_error=:.3g} {step=:.3g}"
    )


def check_against_plain(op, plain, *inputs, gradients=False):
    """Run `op`, `plain`, and `plain` in float64, on the same float tensors."""
    runs = []
    seeds = None
    for function, widen in ((op, False), (plain, False), (plain, True)):
        leaves = [(x.double() if widen else x).detach().requires_grad_(gradients) for x in inputs]
        outputs = as_tuple(function(*leaves))
        grads = ()
        if gradients:
            seeds = seeds or [
                randn(*out.shape, dtype=out.dtype, device=out.device) for out in outputs
            ]
            cotangents = [seed.to(out.dtype) for seed, out in zip(seeds, outputs, strict=True)]
            grads = torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
        runs.append((outputs, grads))
    for kind, factor, label in ((0, 2, "output"), (1, 3, "gradient")):
        for index, trio in enumerate(zip(*(run[kind] for run in runs), strict=True)):
            assert_accurate(*trio, factor, f"{label} {index}")
    return runs[0][0]


@contextlib.contextmanager
def counted():
    """The launches interpreted in the block. Its tensors must be on the CPU."""
    from fusedops.runtime.interpreter import count_launches

    with count_launches() as launches:
        yield launches
