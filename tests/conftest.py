"""One suite for both machines: kernels are interpreted on a CPU and compiled on a GPU."""

import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import fusedops
from fusedops.runtime.readiness import why_no_gpu
from fusedops.runtime.trials import forget_verdicts
from fusedops.runtime.tuning import forget_choices
from gpusim import simulated_card

HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_TRITON:
    collect_ignore_glob = ["devtools/*", "runtime/test_interpreter_*", "bench/*", "simulated/*"]

# Seeded, so that a failure repeats. The fixtures hold no state between examples.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=20)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--gpu", action="store_true", help="fail if there is no GPU to test on")
    parser.addoption("--offline", action="store_true", help="skip the tests that download models")
    parser.addoption(
        "--compile-for",
        metavar="ARCH",
        help="also compile every interpreted launch for this GPU",
    )


def pytest_configure(config):
    settings.load_profile("thorough" if config.getoption("--slow") else "quick")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    if config.getoption("--gpu") and (reason := why_no_gpu()):
        raise pytest.UsageError(f"--gpu needs a GPU: {reason}")


def pytest_terminal_summary(terminalreporter):
    reason = why_no_gpu()
    place = f"the CPU, with no GPU: {reason}" if reason else torch.cuda.get_device_name()
    terminalreporter.write_line(f"These tests ran on {place}")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "slow" in item.keywords and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        if "hub" in item.keywords and config.getoption("--offline"):
            item.add_marker(pytest.mark.skip(reason="needs the Hub"))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("simulator") and not simulated_card():
            item.add_marker(pytest.mark.skip(reason="runs under scripts/simulate"))


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDOPS_TABLE", str(tmp_path / "table.json"))
    forget_choices()
    monkeypatch.setattr("fusedops.runtime.verdicts.cache_folder", lambda: tmp_path)
    monkeypatch.delenv("FUSEDOPS_TRIALS", raising=False)
    forget_verdicts()
    # Several workers share one GPU.
    monkeypatch.setattr("fusedops.engine.running.kv_cache._GPU_SHARE", 0.15)
    monkeypatch.delenv("FUSEDOPS_BACKEND", raising=False)
    monkeypatch.delenv("FUSEDOPS_CHECK", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def kernels(request, monkeypatch):
    """The Triton backend, with NaN or the largest integer in every fresh allocation."""
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    if arch := request.config.getoption("--compile-for"):
        _compile_each_launch(arch, monkeypatch)
    with fusedops.backend("triton"):
        _poison_allocations(monkeypatch)
        yield


@pytest.fixture(params=["triton", "reference"])
def backend(request):
    if request.param == "triton":
        request.getfixturevalue("kernels")
    with fusedops.backend(request.param):
        yield request.param


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def checked(monkeypatch):
    """Values in index tensors are checked on a GPU too."""
    monkeypatch.setenv("FUSEDOPS_CHECK", "1")


def _poison_allocations(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *size, **options):
        tensor = new_empty(self, *size, **options)
        if type(tensor) is not torch.Tensor:
            return tensor
        return tensor.fill_(
            torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max
        )

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def _compile_each_launch(arch, monkeypatch):
    from fusedops.devtools.offline import Compiler
    from fusedops.runtime import interpreter
    from fusedops.runtime.devices import KNOWN_DEVICES

    interpret = interpreter.interpret

    def compile_and_interpret(kernel, grid, *args, **options):
        Compiler(KNOWN_DEVICES[arch]).take(kernel, grid, args, options)
        interpret(kernel, grid, *args, **options)

    monkeypatch.setattr(interpreter, "interpret", compile_and_interpret)
