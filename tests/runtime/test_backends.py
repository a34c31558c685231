import contextlib
import signal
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


def test_blocks_on_two_threads_may_end_in_any_order():
    first, second = fusedops.backend("triton"), fusedops.backend("triton")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert backends.current_backend() == "triton"
    second.__exit__(None, None, None)
    assert backends.current_backend() == "auto"


def test_a_thread_in_a_block_of_its_own_keeps_its_choice():
    both_inside, seen = threading.Barrier(2, timeout=60), {}

    def work(name):
        with fusedops.backend(name):
            both_inside.wait()
            seen[name] = backends.current_backend()
            both_inside.wait()

    thread = threading.Thread(target=work, args=["reference"])
    thread.start()
    work("triton")
    thread.join()
    assert seen == {"reference": "reference", "triton": "triton"}
    assert backends.current_backend() == "auto"


@needs_triton
def test_an_interrupt_at_any_moment_leaves_triton_as_it_was():
    import triton.language as tl

    before, x = dict(vars(tl)), torch.ones(2, 8)
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with fusedops.backend("triton"):
            fusedops.rms_norm(x, x[0])
            for _ in range(200):
                # NumPy reports an interrupt inside `__index__` as a TypeError.
                with contextlib.suppress(KeyboardInterrupt, TypeError):
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                    for _ in range(100):
                        fusedops.rms_norm(x, x[0])
                assert vars(tl) == before
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


@needs_triton
def test_the_kernels_run_under_tritons_own_interpreter_switch(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("FUSEDOPS_BACKEND", "triton")
    program = """
import torch, fusedops
q = torch.randn(5, 2, 16, dtype=torch.bfloat16)
run = lambda: fusedops.rms_norm(
    fusedops.packed_attention(q, q, q, torch.tensor([0, 5]), causal=True), q[0, 0]
)
result = run()
with fusedops.backend("reference"):
    torch.testing.assert_close(result, run(), rtol=0.02, atol=0.02)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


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


def test_fp32_gemms_follow_torchs_tf32_switch():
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
