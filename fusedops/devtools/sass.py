"""NVIDIA's machine code (SASS), as `cuobjdump` prints it: its instructions and control flow."""

import hashlib
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import triton
from triton.runtime.cache import get_cache_manager

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+)?\s*([A-Z][\w.]*)([^;]*);")
_JUMP_TABLE = re.compile(r"Offset of Indirect Branch: (0x\w+).*\s+Targets:(.*)")

# By the address of an indirect branch, the addresses that it can go to.
JumpTables = Mapping[int, Sequence[int]]


class Instruction(NamedTuple):
    address: int
    predicate: str  # such as "@!P0", or empty
    opcode: str  # with its modifiers
    operands: tuple[str, ...]

    def __str__(self) -> str:
        text = f"{self.predicate} {self.opcode} {', '.join(self.operands)}"
        return f"`{text.strip()}` at {self.address:#x}"

    @property
    def target(self) -> int | None:
        """Where a direct branch or a call goes."""
        is_jump = self.opcode.startswith(("BRA", "CALL.REL"))
        return int(self.operands[-1], 16) if is_jump else None

    @property
    def falls_through(self) -> bool:
        """Whether the next instruction can run after this one. After a call it does, later."""
        if self.predicate:
            return True
        if self.opcode.startswith("BRA"):
            return len(self.operands) > 1  # the first is then a condition
        return not self.opcode.startswith(("EXIT", "RET", "BRX"))


def cuobjdump(cubin: bytes, flag: str) -> str:
    """Disassembling takes about as long as compiling, so Triton's cache keeps the text too."""
    cache, name = get_cache_manager(hashlib.sha256(cubin).hexdigest()), f"cuobjdump{flag}.txt"
    if path := cache.get_file(name):
        return Path(path).read_text()
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    command = [str(tool), flag, cache.put(cubin, "kernel.cubin")]
    # cuobjdump looks for nvdisasm on the PATH, and Triton ships the matching one.
    environment = {"PATH": str(tool.parent)}
    text = subprocess.check_output(command, text=True, env=environment, stderr=subprocess.PIPE)
    cache.put(text, name, binary=False)
    return text


def parse(sass: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), predicate, opcode, tuple(map(str.strip, operands.split(","))))
        for address, predicate, opcode, operands in _LINE.findall(sass)
    ]


def jump_tables(cubin: bytes) -> JumpTables:
    return {
        int(branch, 16): [int(target, 16) for target in targets.split()]
        for branch, targets in _JUMP_TABLE.findall(cuobjdump(cubin, "-elf"))
    }


def successors(code: Sequence[Instruction], tables: JumpTables) -> list[list[int]]:
    """For each instruction, the indices of those that can run next."""
    index_at = {instruction.address: index for index, instruction in enumerate(code)}
    result = []
    for index, instruction in enumerate(code):
        target = instruction.target
        targets = tables.get(instruction.address, ()) if target is None else [target]
        falls_through = instruction.falls_through and index + 1 < len(code)
        result.append([index_at[address] for address in targets] + [index + 1] * falls_through)
    return result
