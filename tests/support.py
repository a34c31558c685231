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


def slow_except(values, *quick):
    """Parameters, of which only those in `quick` run on every change."""
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in values]


def slow_after(count, *rows):
    """Rows of parameters, of which only the first `count` run on every change."""
    slow = [pytest.param(*row, marks=pytest.mark.slow) for row in rows[count:]]
    return [*rows[:count], *slow]


def randn(*shape, dtype=torch.float32, std=1.0, device=DEVICE):
    """Drawn on the CPU, so that both machines test the same numbers."""
    return (torch.randn(shape) * std).to(device, dtype)


def ints(values, dtype=torch.int32, device=DEVICE):
    return torch.tensor(values, dtype=dtype, device=device)


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def assert_accurate(result, plain, exact, factor=2, label="result"):
    """The largest error is at most `factor` times plain PyTorch's, plus one rounding step.

    That must hold over the whole tensor, and again with each row's errors measured against that
    row's own size, so that small rows can't hide behind large ones.
    """
    assert (result.shape, result.dtype) == (plain.shape, plain.dtype), label
    finite = exact.isfinite()
    torch.testing.assert_close(result[~finite].double(), exact[~finite].double(), msg=label)
    if not finite.any():
        return
    eps, exact = torch.finfo(result.dtype).eps, exact.double()
    errors = [(x.double() - exact).abs().where(finite, 0) for x in (result, plain)]
    magnitudes = exact.abs().where(finite, 0)
    for scope, size in (("tensor", 1.0), ("row", _row_sizes(magnitudes))):
        error, plain_error, largest = ((x / size).max().item() for x in (*errors, magnitudes))
        assert error <= factor * plain_error + eps * largest, (
            f"{label}, by {scope}: {error=:.3g} {plain_error=:.3g} step={eps * largest:.3g}"
        )


def _row_sizes(magnitudes):
    """Each row's largest value. A row that cancels to less than the median row counts as that."""
    sizes = magnitudes.amax(-1, keepdim=True)
    return sizes.clamp(min=sizes[sizes > 0].median()) if sizes.any() else 1.0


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
