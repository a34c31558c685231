import subprocess
import sys
import threading

import pytest
import torch

import fusedops
from fusedops.runtime import backends
from fusedops.runtime.precision import dot_precision
from tests.support import counted, needs_triton


def launches_of_a_norm():
    with counted() as launches:
        fusedops.rms_norm(torch.ones(2, 8), torch.ones(8))
    return len(launches)


@needs_triton
def test_the_block_overrides_the_environment_and_is_undone(monkeypatch):
    assert launches_of_a_norm() == 0
    monkeypatch.setenv("FUSEDOPS_BACKEND", "triton")
    assert launches_of_a_norm() == 1
    with pytest.raises(KeyError), fusedops.backend("reference"):  # noqa: PT012
        assert launches_of_a_norm() == 0
        raise KeyError
    assert launches_of_a_norm() == 1


def test_the_choice_reaches_other_threads():
    seen = []
    with fusedops.backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(backends.current_backend()))
        thread.start()
        thread.join()
    assert seen == ["reference"]


def test_an_unknown_backend_is_named(monkeypatch):
    with (
        pytest.raises(ValueError, match="backend is 'cuda', expected 'auto'"),
        fusedops.backend("cuda"),
    ):
        pass
    monkeypatch.setenv("FUSEDOPS_BACKEND", "fast")
    with pytest.raises(ValueError, match="FUSEDOPS_BACKEND is 'fast'"):
        fusedops.rms_norm(torch.ones(8), torch.ones(8))


def test_a_gpu_call_never_falls_back(monkeypatch):
    monkeypatch.setattr(backends, "has_triton", lambda: False)
    with pytest.raises(ImportError, match="Triton is not installed"):
        backends.runs_kernels(torch.device("cuda"))


def test_fp32_products_follow_torchs_tf32_switch():
    assert dot_precision(torch.float32) == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert dot_precision(torch.float32) == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_import_is_light_and_the_reference_needs_no_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, fusedops
assert not {"transformers", "huggingface_hub", "typer", "torch._dynamo"} & set(sys.modules)
assert not torch.cuda.is_initialized()
x = torch.ones(2, 64)
print(fusedops.w4a4_linear(fusedops.rms_norm(x, x[0]), fusedops.quantize_weight(x)).shape)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "torch.Size([2, 2])", result.stderr
