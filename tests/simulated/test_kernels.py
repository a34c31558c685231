"""Every default kernel's compiled code, against its op's reference."""

import dataclasses
import re

import pytest
import torch

import gpusim
from fusedops.devtools.self_check import OK, check_workload
from fusedops.devtools.shapes import SMALL
from fusedops.devtools.workloads import FAMILIES, workloads
from tests.attention.test_hopper import FACTS
from tests.simulated.support import ROOT, assert_passes_on

pytestmark = pytest.mark.simulator

# Only the tuner picks these. tests/devtools/test_candidates.py runs them.
OPT_IN = {"widen_kernel", "w4a4_widened_kernel"}
# Only on sm_80, 86 and 89. tests/gemm/test_native.py runs them.
INT4_MMA = {"pack_nibbles_kernel", "w4a4_s4_kernel"}
# Only for act-order, unaligned rows and experts. tests/gemm/test_sm90.py runs it.
GATHER = {"gather_kernel"}


def kernels_in(family):
    """Those that this card can run."""
    paths = (ROOT / "fusedops" / family).glob("kernels/**/*.py")
    sources = (
        path.read_text()
        for path in paths
        if FACTS.has_wgmma or not re.search("sm90|quantized_gemms", str(path.relative_to(ROOT)))
    )
    return {name for source in sources for name in re.findall(r"def (\w+_kernel)\(", source)}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_default_kernel_runs_and_agrees(request, monkeypatch, family):
    model, expected = SMALL, kernels_in(family) - OPT_IN - INT4_MMA - GATHER
    if family == "moe" and not request.config.getoption("--slow"):
        # They take long to compile, and tests/moe/test_hopper.py runs them.
        monkeypatch.setattr("fusedops.moe.kernels.float_gemms.suits_hopper", lambda *_: False)
        expected = {name for name in expected if "hopper" not in name}
    if family == "attention" and not (request.config.getoption("--slow") and FACTS.has_wgmma):
        model = dataclasses.replace(SMALL, max_length=530, max_sequences=2)  # its cost is quadratic
    with gpusim.interleaved(seed=0), gpusim.count_launches() as launches:
        findings = [
            check_workload(workload, "bfloat16", torch.device("cuda"))
            for workload in workloads(model)
            if workload.family == family
        ]
    assert [finding for finding in findings if finding.status != OK] == []
    ran = {launch.kernel for launch in launches}
    assert expected - ran == set()


@pytest.mark.slow
@pytest.mark.parametrize("card", ["a100", "3090", "4090", "5090"])
def test_they_do_on_the_other_cards(card):
    assert_passes_on(card, f"{__file__}::test_each_default_kernel_runs_and_agrees")


@pytest.mark.slow
@pytest.mark.parametrize(("card", "test"), [("3090", "s4_equals"), ("5090", "nvfp4_equals")])
def test_the_4_bit_tensor_cores_equal_their_fallback_kernels(card, test):
    assert_passes_on(card, "tests/gemm/test_native.py", "-k", test)
