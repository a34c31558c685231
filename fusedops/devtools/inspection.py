"""What each workload's kernels compile to, with no GPU."""

from typing import Any

from fusedops.devtools.binary import GLOBAL_LOADS, TENSOR_CORE, Binary
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.devtools.workloads import Workload
from fusedops.runtime.sizes import ceil_div


def inspect_workload(workload: Workload, arch: str) -> list[dict[str, Any]]:
    with compile_for(arch) as binaries:
        workload.prepare(Inputs("meta"))()
    distinct = {binary.compiled.hash: binary for binary in binaries}
    return [_describe(workload, binary) for binary in distinct.values()]


def _describe(workload: Workload, binary: Binary) -> dict[str, Any]:
    resident, tile = binary.programs_per_sm, binary.tile_rows
    return {
        "op": workload.op,
        "kernel": binary.name,
        "arch": binary.facts.arch,
        "shape": workload.model.name,
        "case": workload.case,
        "registers": binary.registers,
        "spill_bytes": binary.spill_bytes,
        "shared_bytes": binary.shared_bytes,
        "programs_per_sm": resident,
        "warps_per_sm": resident and resident * binary.compiled.metadata.num_warps,
        "uses_wgmma": binary.uses_wgmma,
        "tensor_core_instructions": binary.count(TENSOR_CORE),
        "load_instructions": binary.count(GLOBAL_LOADS),
        "main_loop_instructions": binary.main_loop.total() or None,
        "tile_fill": tile and round(workload.rows / (ceil_div(workload.rows, tile) * tile), 3),
        "waves": resident and round(binary.programs / (resident * binary.facts.num_sms), 2),
        "hazards": binary.hazards,
        "instructions": dict(binary.instructions),
    }
