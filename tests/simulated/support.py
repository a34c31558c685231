"""Runs a command on another simulated card than the tests' own."""

import subprocess
import sys
from pathlib import Path

import pytest

from gpusim import simulated_card

ROOT = Path(__file__).parents[2]

needs_hopper = pytest.mark.skipif(
    simulated_card() is not None and simulated_card().major != 9, reason="needs wgmma and TMA"
)


def on_card(card, *arguments, gpus=1):
    """Run Python with `arguments`, and return the finished process."""
    simulator = [sys.executable, "-m", "gpusim", f"--card={card}", f"--gpus={gpus}"]
    command = [*simulator, sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def assert_passes_on(card, *tests):
    process = on_card(card, "-m", "pytest", "-q", "--slow", "-p", "no:cacheprovider", *tests)
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-2000:]
    assert " passed" in process.stdout
