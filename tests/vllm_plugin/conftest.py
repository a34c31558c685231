"""These tests need vLLM's environment, and run with scripts/test-vllm."""

import contextlib
import os

import pytest

import fusedops
from fusedops.runtime import launch

if os.environ.get("VLLM_HOST_IP") != "127.0.0.1" or not os.environ.get("VLLM_NO_USAGE_STATS"):
    collect_ignore_glob = ["*"]


@pytest.fixture
def launched(monkeypatch):
    """A block that runs our Triton kernels, and gives the set of their names."""

    @contextlib.contextmanager
    def block():
        names, bind = set(), launch.bind_launch

        def recording(kernel, *args):
            names.add(kernel.__name__)
            return bind(kernel, *args)

        with monkeypatch.context() as patch, fusedops.backend("triton"):
            patch.setattr(launch, "bind_launch", recording)
            yield names

    return block
