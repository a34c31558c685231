"""`fusedops info`."""

import torch

from fusedops.devtools.environment import versions
from fusedops.runtime.backends import current_backend, describe_backend
from fusedops.runtime.devices import facts_of
from fusedops.runtime.readiness import toolchain_fault, why_no_gpu
from fusedops.runtime.tables import tables_for, user_table_path


def info() -> None:
    """Print the versions, the device, the backend and the tuned tables in use."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name, value in describe_machine(device).items():
        print(f"{name + ':':<14}{value}")


def describe_machine(device: torch.device) -> dict[str, str]:
    facts = facts_of(device)
    tables = [
        f"{table.path} ({sum(map(len, table.entries.values()))} entries)"
        for table in tables_for(facts.name)
    ]
    lines = {name: version or "not installed" for name, version in versions().items()}
    if device.type == "cuda":
        lines["device"] = f"{facts.name}, {facts.arch}, {facts.num_sms} SMs"
        lines["compiler"] = toolchain_fault() or "found, with Python.h"
    else:
        lines["device"] = device.type
        lines["gpu"] = why_no_gpu() or "not chosen"
    return lines | {
        "backend": f"{current_backend()}, which runs {describe_backend(device)}",
        "table": ", then ".join(tables) or f"none at {user_table_path(facts.name)}; rules apply",
    }
