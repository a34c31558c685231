"""Finds the faults that `ptxas` has been known to leave around wgmma.

The simulator executes PTX, and so can't see them. Two have given other projects wrong results:
a register that is reused while a wgmma still needs it (Triton's change 11781), and a descriptor
built from a uniform register that nothing wrote (flash-linear-attention's issue 984).
"""

import re
from collections.abc import Iterator, Sequence

from fusedops.devtools.sass import Instruction, JumpTables, successors

# Their first operand is an input.
_NO_RESULT = ("ST", "RED.", "REDG", "BAR", "BRA", "BRX", "RET", "WARPSYNC", "NANOSLEEP")
_DESCRIPTOR = re.compile(r"gdesc\[UR(\d+)\]")
_PREDICATE = re.compile(r"!?U?P[\dT]")
_MOST_GROUPS = 8  # older ones are merged, so that a loop without a wait has finitely many states

# The unfinished wgmmas, by index, in the groups that a wait counts. The last is not yet committed.
InFlight = tuple[frozenset[int], ...]


def find_hazards(code: Sequence[Instruction], tables: JumpTables) -> list[str]:
    """Describe each hazard. A wgmma that the search can't reach is one too: it went unchecked."""
    wgmmas = [index for index, instruction in enumerate(code) if _is_wgmma(instruction)]
    if not wgmmas:
        return []
    following = successors(code, tables)
    written = _uniforms_written_before(code, following)
    hazards = [f"no known path reaches {code[index]}" for index in wgmmas if index not in written]
    for index, registers in sorted(written.items()):
        if unset := _uniforms_read(code[index]) - registers:
            hazards.append(f"{code[index]} reads UR{min(unset)}, which nothing has written")
    return hazards + list(dict.fromkeys(_clashes_with_wgmmas_in_flight(code, following)))


def _uniforms_written_before(
    code: Sequence[Instruction], following: list[list[int]]
) -> dict[int, frozenset[int]]:
    """For each instruction that is reached, the uniform registers that some path to it writes."""
    written, pending = {0: frozenset[int]()}, [0]
    while pending:
        index = pending.pop()
        after = written[index].union(_results(code[index], "UR"))
        for successor in following[index]:
            if successor not in written or not after <= written[successor]:
                written[successor] = after.union(written.get(successor, ()))
                pending.append(successor)
    return written


def _clashes_with_wgmmas_in_flight(
    code: Sequence[Instruction], following: list[list[int]]
) -> Iterator[str]:
    start: tuple[int, InFlight] = 0, (frozenset(),)
    visited, pending = {start}, [start]
    while pending:
        index, in_flight = pending.pop()
        for wgmma in sorted(frozenset[int]().union(*in_flight)):
            if clash := _clash(code[index], code[wgmma]):
                yield f"{code[index]} {clash} of an unfinished wgmma"
        after = _in_flight_after(code[index], index, in_flight)
        states = {(successor, after) for successor in following[index]} - visited
        visited |= states
        pending += sorted(states, key=lambda state: state[0])


def _in_flight_after(instruction: Instruction, index: int, in_flight: InFlight) -> InFlight:
    *committed, uncommitted = in_flight
    if instruction.opcode.startswith("WARPGROUP.DEPBAR") and not instruction.predicate:
        may_remain = int(instruction.operands[-1], 16)
        return *committed[max(len(committed) - may_remain, 0) :], uncommitted
    if not _is_wgmma(instruction):
        return in_flight
    if "gsb0" not in instruction.operands:
        return *committed, uncommitted | {index}
    if len(committed) == _MOST_GROUPS:
        committed[:2] = [committed[0] | committed[1]]
    return *committed, uncommitted | {index}, frozenset()


def _clash(instruction: Instruction, wgmma: Instruction) -> str | None:
    if instruction.predicate == "@!PT":  # it never runs
        return None
    results, accumulator = _results(instruction, "R"), _results(wgmma, "R")
    if _overlap(results, _registers(wgmma.operands[1], 4, "R")):
        return "overwrites the A operand"
    if _is_wgmma(instruction):  # the hardware orders those that share an accumulator
        return None
    if _overlap(results, accumulator):
        return "overwrites the accumulator"
    if any(register in accumulator for register in _inputs(instruction, "R")):
        return "reads the accumulator"
    return None


def _is_wgmma(instruction: Instruction) -> bool:
    return "GMMA" in instruction.opcode


def _result_position(instruction: Instruction) -> int | None:
    if instruction.opcode.startswith(_NO_RESULT):
        return None
    has_predicate_first = _PREDICATE.fullmatch(instruction.operands[0]) is not None
    if not has_predicate_first:
        return 0
    has_both = instruction.opcode.startswith(("SHFL", "LOP3", "ULOP3", "ATOM", "R2UR", "ELECT"))
    return 1 if has_both else None


def _results(instruction: Instruction, kind: str) -> range:
    """The registers of one kind, "R" or "UR", that an instruction writes."""
    position = _result_position(instruction)
    if position is None:
        return range(0)
    return _registers(instruction.operands[position], _result_width(instruction.opcode), kind)


def _result_width(opcode: str) -> int:
    name, *modifiers = opcode.split(".")
    if name.endswith("GMMA"):  # a warp group's 128 threads share 64 rows of N columns
        columns = int(modifiers[0].split("x")[1])
        return columns // (4 if modifiers[1] == "F16" else 2)
    if name == "LDSM":
        return int(modifiers[-1]) if modifiers[-1].isdigit() else 1
    if name.endswith("MMA") or "128" in modifiers:
        return 4
    is_pair = "64" in modifiers or "WIDE" in modifiers or opcode == "CS2R"
    return 2 if is_pair else 1


def _inputs(instruction: Instruction, kind: str) -> list[int]:
    """The registers of one kind that an instruction names as inputs. Of a vector, the first."""
    result = _result_position(instruction)
    return [
        int(number)
        for position, operand in enumerate(instruction.operands)
        if position != result or "[" in operand
        for number in re.findall(rf"\b{kind}(\d+)", operand)
    ]


def _uniforms_read(instruction: Instruction) -> set[int]:
    if not _is_wgmma(instruction):
        return set(_inputs(instruction, "UR"))
    descriptor = _DESCRIPTOR.search(" ".join(instruction.operands))
    if descriptor is None or instruction.operands[0] == "RZ":  # it only commits an empty group
        return set()
    # Two registers describe A, unless A itself is in registers, and the next two describe B.
    first, is_a_in_registers = int(descriptor[1]), instruction.operands[1].startswith("R")
    return set(range(first + 2 * is_a_in_registers, first + 4))


def _registers(operand: str, count: int, kind: str) -> range:
    first = re.fullmatch(rf"{kind}(\d+)(\.\w+)*", operand)
    return range(int(first[1]), int(first[1]) + count) if first else range(0)


def _overlap(some: range, others: range) -> bool:
    return max(some.start, others.start) < min(some.stop, others.stop)
