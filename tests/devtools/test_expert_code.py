"""What the experts' GEMMs for Hopper compile to, and which calls reach them."""

import os
import re
from functools import partial

import pytest
import torch

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.devtools.shapes import MIXTRAL_8X7B, QWEN3_30B_A3B
from fusedops.devtools.workloads import with_backward, workloads
from fusedops.moe.call import MoeCall, SortedAssignments
from fusedops.moe.kernels import float_gemms
from fusedops.runtime import compat
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.launch import send_meta_launches_to
from fusedops.runtime.trials import MAX_BYTES, forced_verdict
from tests.devtools.support import compiled, workload_named
from tests.support import slow_except

TRIALS = ("GATE_UP", "SORTED_GEMM", "ACTIVATION_GRAD", "WEIGHT_GRAD")


class Names(list):
    """A sink that lists the kernels, and compiles none."""

    def __init__(self, arch="sm_90"):
        self.facts = KNOWN_DEVICES[arch]

    def __bool__(self):
        return True

    def take(self, kernel, grid, args, options):
        self.append(kernel.__name__)


@pytest.mark.parametrize("form", slow_except(["train", "gpt-oss"], "train"))
def test_their_loops_are_short_and_neither_spill_nor_serialize(form):
    with forced_verdict(True):
        binaries = compiled(workload_named(f"fused_moe/qwen3-30b-a3b/8192-tokens-{form}"))
    gemms = [binary for binary in binaries if binary.uses_wgmma]
    assert ["hopper" in binary.name for binary in gemms] == [True] * 6
    for binary in gemms:
        # It would hang with fewer registers to share out, or if Triton took one of our barriers.
        assert binary.registers == 128
        assert max(map(int, re.findall(r"\.sync\s+(\d+)", binary.compiled.asm["ptx"]))) < 8
        assert len(binary.tensor_loops) == 3
        for loop in binary.tensor_loops:
            assert (loop.mma_tiles, loop["WARPGROUP.DEPBAR.LE"]) == (8, 1)
            # A gathered operand needs a proxy fence at each step.
            assert loop.total() <= 1.1 * (56 if binary.count(("LDGSTS",)) else 51)
            assert not [op for op in loop if op.startswith(("LDL", "STL"))]


@pytest.mark.slow
def test_the_largest_compiles_in_15_seconds(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    make = Inputs("meta", torch.float16)
    call = MoeCall(make.normal(999, 2), None, None, make.indices([[0, 1]] * 999), "gelu", True)
    assignments = SortedAssignments(*(make.indices([0] * n) for n in (2, 1998, 1998)))
    operands = make.normal(999, 992), make.weight(2, 992, 736), call, assignments
    start = sum(os.times()[:4])  # ptxas is a child process
    with compile_for("sm_90") as binaries:
        float_gemms.ACTIVATION_GRAD.kernel(*operands, make.normal(1998, 1472), True, True)
    assert sum(os.times()[:4]) - start < 15
    assert binaries[0].hazards == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 6),
        ({"tokens": 64}, 0),
        ({"dtype": torch.float32}, 0),
        ({"arch": "sm_80"}, 0),
        ({"arch": "sm_100"}, 0),
        ({"hidden": 264}, 0),
        ({"width": 176}, 2),  # only where gate and up together are K or M
        ({"width": 96}, 4),  # half a tile of columns is too few
        ({"has_lora": True}, 4),  # an adapter joins the down GEMM and the activation's gradient
    ],
    ids=str,
)
def test_which_calls_reach_them(changes, expected):
    def launches(
        tokens=512, hidden=256, width=160, dtype=torch.bfloat16, arch="sm_90", has_lora=False
    ):
        make = Inputs("meta", dtype)
        lora = (make.weight(4, 8, width), make.weight(4, hidden, 8)) if has_lora else None
        layer = partial(fusedops.fused_moe, ids=make.indices([[0, 1]] * tokens), down_lora=lora)
        experts = make.weight(4, 2 * width, hidden), make.weight(4, hidden, width)
        with send_meta_launches_to(names := Names(arch)), forced_verdict(True):
            with_backward(layer, make.normal(tokens, hidden), *experts, make.normal(tokens, 2))()
        return names

    assert sum("hopper" in name for name in launches(**changes)) == expected


@pytest.mark.parametrize("model", [QWEN3_30B_A3B, MIXTRAL_8X7B], ids=lambda model: model.name)
def test_a_trial_has_as_many_experts_as_fit_its_memory(monkeypatch, model):
    held = []

    def run(trial, like, shape, *args):
        noise = trial.noise(None, *args)
        leaves = compat.pytree.tree_leaves((noise, trial.kernel(*noise), trial.fallback(*noise)))
        held.append(sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor)))
        return trial.kernel(*args)

    for trial in (getattr(float_gemms, name) for name in TRIALS):
        monkeypatch.setattr(trial, "run", partial(run, trial))
    (workload,) = (each for each in workloads(model) if each.case == "8192-tokens-train")
    with send_meta_launches_to(Names()):
        workload.prepare(Inputs("meta"))()
    assert len(held) == 6
    assert all(0.3 * MAX_BYTES < nbytes < 0.76 * MAX_BYTES for nbytes in held), held
