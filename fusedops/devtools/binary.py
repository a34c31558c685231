"""What a compiled kernel's machine code says about it."""

import functools
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton

from fusedops.runtime.devices import DeviceFacts

_SASS_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_AMDGCN_LINE = re.compile(r"^\t((?:[sv]|ds|global|buffer|flat|scratch)_\w+)", re.MULTILINE)
_WGMMA = ("HGMMA", "IGMMA", "QGMMA")


@dataclass(frozen=True)
class Binary:
    facts: DeviceFacts
    compiled: Any  # Triton's CompiledKernel

    @property
    def name(self) -> str:
        return self.compiled.name

    @property
    def shared_bytes(self) -> int:
        return self.compiled.metadata.shared

    @property
    def registers(self) -> int:
        return self._resource(r"REG:(\d+)", r"\.vgpr_count:\s+(\d+)")

    @property
    def spill_bytes(self) -> int:
        """Bytes of local memory a thread."""
        return self._resource(r"STACK:(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")

    @functools.cached_property
    def assembly(self) -> str:
        return self._cuobjdump("-sass") if self.facts.is_nvidia else self.compiled.asm["amdgcn"]

    @functools.cached_property
    def instructions(self) -> Counter[str]:
        """Opcodes, with their modifiers, and how often each stands in the code."""
        if not self.facts.is_nvidia:
            return Counter(_AMDGCN_LINE.findall(self.assembly))
        return Counter(opcode for _, opcode, _ in _SASS_LINE.findall(self.assembly))

    @property
    def uses_wgmma(self) -> bool:
        return any(opcode.startswith(_WGMMA) for opcode in self.instructions)

    @property
    def bulk_load_share(self) -> float:
        """Of the bytes that the global load instructions move, the share in 128-bit or
        asynchronous ones. Each counts once, however often it runs. NVIDIA only.
        """
        moved: Counter[bool] = Counter()
        for opcode, count in self.instructions.items():
            name, *modifiers = opcode.split(".")
            if name == "UTMALDG":
                moved[True] += 16 * count
            elif name in ("LDG", "LDGSTS"):
                width = _access_bytes(modifiers)
                moved[name == "LDGSTS" or width >= 16] += width * count
        return moved[True] / max(moved.total(), 1)

    @functools.cached_property
    def _resource_usage(self) -> str:
        return self._cuobjdump("-res-usage") if self.facts.is_nvidia else self.assembly

    def _resource(self, nvidia_pattern: str, amd_pattern: str) -> int:
        pattern = nvidia_pattern if self.facts.is_nvidia else amd_pattern
        return int(re.findall(pattern, self._resource_usage)[0])

    def _cuobjdump(self, flag: str) -> str:
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.compiled.asm["cubin"])
            cubin.flush()
            # cuobjdump looks for nvdisasm on the PATH, and Triton ships the matching one.
            environment = {"PATH": str(tool.parent)}
            command = [str(tool), flag, cubin.name]
            return subprocess.check_output(
                command, text=True, env=environment, stderr=subprocess.PIPE
            )


def _access_bytes(modifiers: list[str]) -> int:
    for modifier in modifiers:
        if bits := re.fullmatch(r"[US]?(8|16|64|128|256)", modifier):
            return int(bits[1]) // 8
    return 4
