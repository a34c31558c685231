"""Compiles workloads for the machine-code tests, and checks every binary for hazards."""

import re
from collections import Counter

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


def bulk_load_share(binary):
    """Of the bytes that the global load instructions move, the share in 128-bit or
    asynchronous ones. Each counts once, however often it runs. NVIDIA only.
    """
    moved = Counter()
    for opcode, count in binary.instructions.items():
        name, *modifiers = opcode.split(".")
        if name == "UTMALDG":
            moved[True] += 16 * count
        elif name in ("LDG", "LDGSTS"):
            width = _access_bytes(modifiers)
            moved[name == "LDGSTS" or width >= 16] += width * count
    return moved[True] / max(moved.total(), 1)


def _access_bytes(modifiers):
    for modifier in modifiers:
        if bits := re.fullmatch(r"[US]?(8|16|64|128|256)", modifier):
            return int(bits[1]) // 8
    return 4
