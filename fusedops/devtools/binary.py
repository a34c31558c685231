"""What a compiled kernel's machine code says about it."""

import functools
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from fusedops.devtools import sass
from fusedops.devtools.hazards import find_hazards
from fusedops.runtime.devices import KIB, DeviceFacts
from fusedops.runtime.proxy_fences import unfenced_wgmmas
from fusedops.runtime.sizes import ceil_div

REGISTERS_PER_SM = 65536
# Warps and programs, where an SM holds fewer than a data-centre card's.
_SM_CAPACITY = {"sm_86": (48, 16), "sm_89": (48, 24), "sm_120": (48, 24)}
_ASYNC_COPY = re.compile(r"ttg\.async_copy_global_to_local [^:]*: tensor<([\dx]+)")
_AMDGCN_LINE = re.compile(r"^\t((?:[sv]|ds|global|buffer|flat|scratch)_\w+)", re.MULTILINE)
_WGMMA = ("HGMMA", "IGMMA", "QGMMA")
_TCGEN05 = ("UTCHMMA", "UTCIMMA", "UTCQMMA", "UTCOMMA")
TENSOR_CORE = (*_WGMMA, *_TCGEN05, "HMMA", "IMMA", "QMMA", "OMMA", "v_mfma")
GLOBAL_LOADS = ("LDG.", "LDGSTS", "UTMALDG", "global_load", "buffer_load")


class Loop(Counter[str]):
    """The opcodes in a loop's body."""

    @property
    def mma_tiles(self) -> float:
        """The tensor-core work of a warp group, in 16-bit MMA tiles of 64 x 128 x 16."""
        work = 0.0
        for opcode, count in self.items():
            if shape := re.match(r"([HIQ])GMMA\.64x(\d+)x(\d+)", opcode):
                # An 8-bit MMA with twice the K takes the same time.
                work += count * int(shape[2]) * int(shape[3]) / (1 if shape[1] == "H" else 2)
            elif opcode.startswith("HMMA.16816"):
                work += count * 8 * 16
        return work / (128 * 16)


@dataclass(frozen=True)
class Binary:
    facts: DeviceFacts
    compiled: Any  # Triton's CompiledKernel
    programs: int  # in the launch's grid
    tile_rows: int | None  # how many tokens, or query rows, a program takes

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
    def registers_per_program(self) -> int:
        """Each thread gets a multiple of eight. NVIDIA only."""
        return 8 * ceil_div(self.registers, 8) * 32 * self.compiled.metadata.num_warps

    @property
    def spill_bytes(self) -> int:
        """Bytes of local memory per thread."""
        return self._resource(r"STACK:(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")

    @functools.cached_property
    def assembly(self) -> str:
        return self._cuobjdump("-sass") if self.facts.is_nvidia else self.compiled.asm["amdgcn"]

    @functools.cached_property
    def instructions(self) -> Counter[str]:
        """Opcodes, with their modifiers, and how often each stands in the code."""
        if not self.facts.is_nvidia:
            return Counter(_AMDGCN_LINE.findall(self.assembly))
        return Counter(instruction.opcode for instruction in self._code)

    @functools.cached_property
    def hazards(self) -> list[str]:
        """What could make a wgmma give wrong results on a card, and not in the interpreter."""
        ptx = self.compiled.asm["ptx"] if self.facts.has_wgmma else ""
        if "wgmma" not in ptx:
            return []
        unfenced = [
            f"no proxy fence follows cp.async before line {index + 1} of the PTX"
            for index in sorted(unfenced_wgmmas(ptx.split("\n")))
            if not self._copies_only_vectors
        ]
        if not self.uses_wgmma:
            return [*unfenced, "the PTX has a wgmma, and none was found in the machine code"]
        tables = sass.jump_tables(self.compiled.asm["cubin"]) if self.count(("BRX",)) else {}
        return unfenced + find_hazards(self._code, tables)

    @functools.cached_property
    def _copies_only_vectors(self) -> bool:
        """Whether Triton's `cp.async` brings nothing that could be a wgmma's operand."""
        shapes = _ASYNC_COPY.findall(self.compiled.asm["ttgir"])
        return bool(shapes) and all(shape.count("x") == 1 for shape in shapes)

    @functools.cached_property
    def _code(self) -> list[sass.Instruction]:
        return sass.parse(self.assembly)

    @functools.cached_property
    def _loops(self) -> dict[tuple[int, int], Loop]:
        """By their first and last address. None are found on AMD."""
        branches = (each for each in self._code if each.opcode.startswith("BRA"))
        jumps = [(each.target, each.address) for each in branches if each.target is not None]
        opcodes = {each.address: each.opcode for each in self._code}
        return {
            (start, end): _every_step(opcodes, start, end, jumps)
            for start, end in jumps
            if start < end
        }

    @property
    def tensor_loops(self) -> list[Loop]:
        """The innermost loops that use the tensor cores. A wait that retries out of line jumps back
        into its loop, and is none.
        """
        busy = {span: loop for span, loop in self._loops.items() if _count(loop, TENSOR_CORE)}
        return [
            loop
            for (start, end), loop in busy.items()
            if not any(start <= last < end for _, last in busy)
        ]

    @property
    def main_loop(self) -> Loop:
        """The innermost loop with the most tensor-core work, the shortest if several tie; without
        tensor cores, the longest. Empty if the code is unrolled.
        """
        if not self.count(TENSOR_CORE):
            return max(self._loops.values(), key=Loop.total, default=Loop())
        return min(
            self.tensor_loops, key=lambda c: (-_count(c, TENSOR_CORE), c.total()), default=Loop()
        )

    @property
    def programs_per_sm(self) -> int | None:
        """How many fit at once, by registers, shared memory and warps. NVIDIA only."""
        if not self.facts.is_nvidia:
            return None
        warps = self.compiled.metadata.num_warps
        by_registers = REGISTERS_PER_SM // self.registers_per_program
        # Each program reserves 1 KiB.
        by_shared = (self.facts.shared_bytes + KIB) // (self.shared_bytes + KIB)
        most_warps, most_programs = _SM_CAPACITY.get(self.facts.arch, (64, 32))
        return min(by_registers, by_shared, most_warps // warps, most_programs)

    def count(self, prefixes: tuple[str, ...]) -> int:
        return _count(self.instructions, prefixes)

    @property
    def uses_wgmma(self) -> bool:
        return self.count(_WGMMA) > 0

    @functools.cached_property
    def _resource_usage(self) -> str:
        return self._cuobjdump("-res-usage") if self.facts.is_nvidia else self.assembly

    def _resource(self, nvidia_pattern: str, amd_pattern: str) -> int:
        pattern = nvidia_pattern if self.facts.is_nvidia else amd_pattern
        return int(re.findall(pattern, self._resource_usage)[0])

    def _cuobjdump(self, flag: str) -> str:
        return sass.cuobjdump(self.compiled.asm["cubin"], flag)


def _every_step(
    opcodes: dict[int, str], start: int, end: int, jumps: list[tuple[int, int]]
) -> Loop:
    """A loop's body. In a persistent GEMM, whose loops over tiles and over K are flattened into
    one, it leaves out the tile's prologue and epilogue, which branches skip on the other steps.
    """
    body = {at: opcode for at, opcode in opcodes.items() if start <= at <= end}
    whole = Loop(body.values())
    if not _count(whole, TENSOR_CORE):
        return whole
    has_stores = _count(whole, ("STG", "UTMASTG"))
    for target, source in jumps:
        if start <= source < target <= end:
            skipped = [at for at in body if source < at < target]
            # An epilogue that stores nothing is known by its wait for the accumulator.
            is_per_tile = has_stores or any(body[at].startswith("WARPGROUP.DEP") for at in skipped)
            if is_per_tile and not any(body[at].startswith(TENSOR_CORE) for at in skipped):
                body = {at: opcode for at, opcode in body.items() if not source < at < target}
    return Loop(body.values())


def _count(opcodes: Counter[str], prefixes: tuple[str, ...]) -> int:
    return sum(count for opcode, count in opcodes.items() if opcode.startswith(prefixes))
