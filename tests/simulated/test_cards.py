"""Cards on which the simulator loads and launches kernels without executing them."""

import json

import pytest

from tests.simulated.support import on_card

pytestmark = pytest.mark.simulator

_EVERY_WORKLOAD = """
import json, sys, warnings
import torch, gpusim
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import SMALL
from fusedops.devtools.workloads import workloads

# torch can abort if Python exits while autograd's own thread is still releasing tensors.
torch.autograd.set_multithreading_enabled(False)
with warnings.catch_warnings(record=True, action="always") as caught:
    with gpusim.count_launches() as launches:
        for workload in workloads(SMALL):
            if workload.name.startswith(tuple(sys.argv[1:])):
                workload.prepare(Inputs("cuda", torch.float16))()
print(json.dumps([[each.kernel for each in launches], [str(each.message) for each in caught]]))
"""


def kernels_and_warnings(card, *prefixes):
    process = on_card(card, "-c", _EVERY_WORKLOAD, *prefixes)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_a_t4_warns_once_and_runs_the_references():
    kernels, warnings = kernels_and_warnings("t4", "packed_attention", "w4a4_linear", "all_reduce")
    assert kernels == []
    assert warnings == [
        "fusedops' kernels need sm_80 or later, and Simulated T4 is sm_75: "
        "running the slower PyTorch references"
    ]


def test_a_b200_loads_the_4_bit_gemm_for_128_tokens():
    assert "w4a4_gemm_kernel" in kernels_and_warnings("b200", "w4a4_linear/small/128-tokens")[0]


@pytest.mark.slow
def test_a_b200_loads_every_default_kernel():
    assert len(set(kernels_and_warnings("b200", "")[0])) >= 30
