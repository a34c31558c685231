"""`fusedops info`."""

import torch

from fusedops.devtools.environment import versions
from fusedops.runtime.backends import current_backend, describe_backend, has_triton
from fusedops.runtime.devices import facts_of, gpu_index
from fusedops.runtime.readiness import toolchain_fault, why_no_gpu
from fusedops.runtime.tables import tables_for, user_table_path
from fusedops.runtime.trials import are_trials_on
from fusedops.runtime.verdicts import driver_version, stored_verdicts, verdicts_folder


def info() -> None:
    """Print the versions, the device, the backend, the tuned tables and the trials' verdicts."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name, value in describe_machine(device).items():
        print(f"{name + ':':<14}{value}")
    for line in describe_verdicts(device):
        print(f"  {line}")


def describe_verdicts(device: torch.device) -> list[str]:
    """What each first-use trial on this card has chosen, and why."""
    if device.type != "cuda" or not has_triton() or not facts_of(device).is_nvidia:
        return []
    return [
        f"{subject.kernel}: {'chosen' if verdict.wins else 'not chosen'}, since {verdict.reason}. "
        f"For {subject.shape_class}"
        for subject, verdict in stored_verdicts(gpu_index(device))
    ]


def describe_machine(device: torch.device) -> dict[str, str]:
    facts = facts_of(device)
    tables = [
        f"{table.path} ({sum(map(len, table.entries.values()))} entries)"
        for table in tables_for(facts.name)
    ]
    lines = {name: version or "not installed" for name, version in versions().items()}
    if device.type == "cuda":
        lines["device"] = f"{facts.name}, {facts.arch}, {facts.num_sms} SMs"
        if facts.is_nvidia:
            lines["driver"] = f"for CUDA {driver_version()}"
        lines["compiler"] = toolchain_fault() or "found, with Python.h"
    else:
        lines["device"] = device.type
        lines["gpu"] = why_no_gpu() or "not chosen"
    return lines | {
        "backend": f"{current_backend()}, which {_what_runs(device)}",
        "table": ", then ".join(tables) or f"none at {user_table_path(facts.name)}; rules apply",
        "trials": f"on, with verdicts in {verdicts_folder()}"
        if are_trials_on()
        else "off, so the fallback kernels run",
    }


def _what_runs(device: torch.device) -> str:
    try:
        return f"runs {describe_backend(device)}"
    except RuntimeError as error:  # this Triton is refused on this card
        return f"can't run: {error}"
