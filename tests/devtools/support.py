"""Compiles workloads for the machine-code tests, and checks every binary for hazards."""

import torch

from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.devtools.workloads import select_workloads


def workload_named(name):
    (workload,) = (each for each in select_workloads(None, None) if each.name == name)
    return workload


def checked(binaries):
    """Each distinct binary once, none of which may have a hazard."""
    assert binaries
    distinct = list({binary.compiled.hash: binary for binary in binaries}.values())
    assert [(binary.name, binary.hazards) for binary in distinct if binary.hazards] == []
    return distinct


def compiled(workload, arch="sm_90", dtype=torch.bfloat16):
    """Compiling fails by itself if a kernel needs more shared memory than the card has."""
    with compile_for(arch) as binaries:
        workload.prepare(Inputs("meta", dtype))()
    return checked(binaries)
