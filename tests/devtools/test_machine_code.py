"""What every kernel compiles to, at real models' shapes."""

import pytest

from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.devtools.shapes import LLAMA_3_8B, QWEN3_30B_A3B
from fusedops.devtools.workloads import workloads

WORKLOADS = workloads(LLAMA_3_8B) + workloads(QWEN3_30B_A3B)
PRODUCTS = {"attention_kernel", "gate_up_kernel", "grouped_gemm_kernel", "w4a4_gemm_kernel"}


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_sm_90(workload):
    with compile_for("sm_90") as binaries:
        workload.prepare(Inputs("meta"))()
    assert binaries
    for binary in binaries:
        assert binary.spill_bytes == 0, binary.name
        if workload.has_large_tiles and binary.name in PRODUCTS:
            assert binary.uses_wgmma, binary.name
        # Narrow loads are for indices and scales. Bulk data is 16-bit or 8-bit, and had any of it
        # lost its alignment, it would come a value at a time.
        assert not [
            op
            for op in binary.instructions
            if op.startswith("LDG.") and op.endswith(("U16", "U8", "S8"))
        ], binary.name
        assert binary.bulk_load_share >= 0.5, binary.name
