import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_every_example_is_run_here():
    assert all(path.stem in Path(__file__).read_text() for path in EXAMPLES.glob("*.py"))


@pytest.mark.parametrize(
    "name", ["own_model", pytest.param("packed_finetuning", marks=pytest.mark.hub)]
)
def test_training_lowers_the_loss(name):
    losses = run(name)["losses"]
    assert losses[-1] < 0.95 * losses[0]


def test_grpo_raises_the_reward_and_samples_from_the_trained_weights():
    names = run("grpo")
    assert names["mean_rewards"][0] < 0.2 < 0.6 < names["mean_rewards"][-1]
    assert max(names["mismatches"]) < 1e-4


def test_paged_decode():
    names = run("paged_decode")
    assert names["seqlens_k"].tolist() == [24, 34]
    assert names["out"].isfinite().all()


def test_quantizing():
    nearest, calibrated = run("quantizing")["errors"]
    assert calibrated < nearest < 0.2


def run_on_two_ranks(name):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node=2", EXAMPLES / f"{name}.py"]
    return subprocess.check_output(
        command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, text=True
    )


def test_tensor_parallel():
    assert "2 ranks give one rank's gradient" in run_on_two_ranks("tensor_parallel")


@pytest.mark.slow
def test_grpo_under_fsdp2():
    out = run_on_two_ranks("grpo")
    assert [float(each) > 0.6 for each in re.findall(r"-> (\d\.\d\d)", out)] == [True, True]
    assert [float(each) < 1e-4 for each in re.findall(r"most (\S+e.\d\d)", out)] == [True, True]
