"""What a first user is told about a machine that isn't ready."""

import contextlib
import subprocess
import sys
import sysconfig
import tomllib
import warnings
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from fusedops.engine.placement import choose_device
from fusedops.runtime import backends, readiness
from fusedops.runtime.devices import KNOWN_DEVICES

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    def fail():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", fail)
    (tmp_path / "nvidia-smi").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_falling_back_to_the_cpu_names_the_cause(old_driver):
    with pytest.warns(UserWarning, match=r"using the CPU.*driver on your system is too old"):
        assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize(("name", "value"), [("CUDA_VISIBLE_DEVICES", ""), ("PATH", "")])
def test_a_hidden_or_absent_gpu_gets_no_warning(old_driver, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with warnings.catch_warnings(action="error"):
        assert choose_device("auto").type == "cpu"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_gpu_flag_fails_without_one():
    command = [sys.executable, "-m", "pytest", "--gpu", "--collect-only", __file__]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode != 0
    assert "--gpu needs a GPU: " in process.stderr


def test_a_missing_compiler_or_header_names_its_package(monkeypatch, tmp_path):
    if readiness.toolchain_fault():
        pytest.skip("needs a C compiler and Python.h")
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    assert f"install python3.{sys.version_info.minor}-dev" in readiness.toolchain_fault()
    monkeypatch.setenv("CC", "no-such-cc")
    assert "CC=no-such-cc doesn't exist" in readiness.toolchain_fault()
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert "no C compiler: install gcc" in readiness.toolchain_fault()


@pytest.mark.gpu
def test_a_first_launch_without_a_compiler_fails_in_one_line(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    program = "import torch, fusedops; fusedops.swiglu(torch.ones(2, device='cuda'))"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stderr.splitlines()[-1].startswith("ImportError: Triton builds a small launcher")


@pytest.mark.parametrize(
    ("arch", "version", "is_refused"),
    [("sm_100", "3.6.0", 1), ("sm_120", "3.7.0", 1), ("sm_100", "3.7.1", 0), ("sm_90", "3.6.0", 0)],
)
def test_blackwell_refuses_a_triton_without_the_fence(monkeypatch, arch, version, is_refused):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", version)
    monkeypatch.setattr(readiness, "query_gpu", lambda _: KNOWN_DEVICES[arch])
    monkeypatch.setattr(readiness, "toolchain_fault", lambda: None)
    monkeypatch.setattr(backends, "gpu_supports_kernels", lambda _: True)
    monkeypatch.setattr(backends, "prepare_triton", readiness.prepare_triton.__wrapped__)
    refusal = pytest.raises(RuntimeError, match=f"Triton {version} .* install Triton 3.7.1")
    with refusal if is_refused else contextlib.nullcontext():
        assert backends.runs_kernels(torch.device("cuda", 0))
    with backends.backend("reference"):
        assert not backends.runs_kernels(torch.device("cuda", 0))


def test_only_tested_versions_of_triton_are_installed():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (triton,) = (
        each for each in map(Requirement, project["dependencies"]) if each.name == "triton"
    )
    versions = ["3.5.1", "3.6.0", "3.7.0", "3.7.1", "3.8.0", "3.9.0"]
    assert list(triton.specifier.filter(versions)) == ["3.6.0", "3.7.1", "3.8.0"]
