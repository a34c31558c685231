"""The checks on wgmma's machine code, with planted hazards. Each of our kernels gets them too."""

import subprocess

import pytest
import triton

from fusedops.devtools import sass
from fusedops.devtools.binary import Binary
from fusedops.devtools.hazards import find_hazards
from tests.devtools.test_offline import compiled_matmul

DESCRIBE = "UIADD3.64 UR6, URZ, 0x2, URZ"
MMA = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"  # A is R8 to R11, D R24 to R31
OTHER_MMA = "HGMMA.64x16x16.F32.BF16 R40, R12, gdesc[UR4], R40, gsb0"
WAIT, WAIT_FOR_ALL_BUT_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, {count:#x}" for count in (0, 1))


def hazards(*lines, tables=None):
    listing = (f"/*{16 * index:04x}*/ {line} ;" for index, line in enumerate([*lines, "EXIT"]))
    return find_hazards(sass.parse("\n".join(listing)), tables or {})


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("MOV R11, RZ", "overwrites the A operand"),
        ("LDS.128 R8, [R0]", "overwrites the A operand"),
        ("LDSM.16.M88.4 R5, [R0]", "overwrites the A operand"),
        ("SHFL.BFLY PT, R9, R0, 0x2, 0x1f", "overwrites the A operand"),
        ("HGMMA.64x16x16.F32.BF16 R4, R12, gdesc[UR4], RZ, !UPT", "overwrites the A operand"),
        ("@P0 IMAD.WIDE R23, R0, R1, R2", "overwrites the accumulator"),
        ("FMUL R0, -R31.reuse, R1", "reads the accumulator"),
        ("STS [R0], R24", "reads the accumulator"),
    ],
)
def test_a_register_that_a_wgmma_still_needs(instruction, expected):
    (hazard,) = hazards(DESCRIBE, MMA, instruction, WAIT)
    assert f"`{instruction}` at 0x20 {expected}" in hazard
    assert hazards(DESCRIBE, MMA, WAIT, instruction) == []


@pytest.mark.parametrize("instruction", ["MOV R12, R8", "MOV R32, RZ", "STS [R0], R8", MMA])
def test_other_uses_are_no_hazard(instruction):
    assert hazards(DESCRIBE, MMA, instruction, WAIT) == []


def test_a_wait_covers_only_the_older_groups():
    start = DESCRIBE, MMA, OTHER_MMA, WAIT_FOR_ALL_BUT_ONE
    assert hazards(*start, "MOV R8, RZ") == []
    assert len(hazards(*start, "MOV R12, RZ")) == 1
    assert len(hazards(DESCRIBE, MMA.removesuffix(", gsb0"), WAIT, "MOV R8, RZ")) == 1
    assert len(hazards(DESCRIBE, MMA, *[OTHER_MMA] * 20, "MOV R8, RZ")) == 1


def test_a_hazard_is_found_around_a_loop_and_past_a_skipped_wait():
    assert len(hazards(DESCRIBE, "MOV R8, RZ", MMA, "@P0 BRA 0x10", WAIT)) == 1
    assert hazards(DESCRIBE, "MOV R8, RZ", MMA, WAIT, "@P0 BRA 0x10") == []
    assert len(hazards(DESCRIBE, MMA, "BRA.DIV UR6, 0x40", WAIT, "MOV R8, RZ")) == 1


def test_a_descriptor_from_a_register_that_nothing_wrote():
    (direct,) = hazards("UMOV UR6, URZ", MMA, WAIT)
    (derived,) = hazards("UIADD3.64 UR6, UR20, 0x2, URZ", MMA, WAIT)
    (of_a,) = hazards(DESCRIBE, MMA.replace("R8, ", ""), WAIT)
    for hazard, register in ((direct, "UR7"), (derived, "UR20"), (of_a, "UR4")):
        assert hazard.endswith(f"reads {register}, which nothing has written")


def test_a_wgmma_that_is_not_reached_fails():
    lines = DESCRIBE, "BRX R0 -0x20", "EXIT", MMA, WAIT
    assert hazards(*lines) == [f"no known path reaches `{MMA}` at 0x30"]
    assert hazards(*lines, tables={0x10: [0x20, 0x30]}) == []


def test_an_indirect_branch_leads_to_each_of_its_targets(tmp_path):
    cases = range(9)
    (tmp_path / "switch.ptx").write_text(
        ".version 8.0\n.target sm_90a\n.address_size 64\n"
        ".entry kernel(.param .u32 choice) {\n.reg .b32 %r;\nld.param.u32 %r, [choice];\n"
        f"table: .branchtargets {', '.join(f'case{n}' for n in cases)};\nbrx.idx %r, table;\n"
        + "".join(f"case{n}: bar.sync {n};\nret;\n" for n in cases)
        + "}\n"
    )
    command = [triton.knobs.nvidia.ptxas.path, "-arch=sm_90a", "switch.ptx", "-o", "switch.cubin"]
    subprocess.run(command, cwd=tmp_path, check=True)
    cubin = (tmp_path / "switch.cubin").read_bytes()
    code = sass.parse(sass.cuobjdump(cubin, "-sass"))
    following = sass.successors(code, sass.jump_tables(cubin))
    assert max(map(len, following)) == len(cases)


def without(opcode, binary):
    planted = Binary(binary.facts, binary.compiled, 1, None)
    vars(planted)["assembly"] = binary.assembly.replace(opcode, "NOP")
    return planted


def test_hazards_planted_in_a_compiled_kernel(monkeypatch):
    binary = compiled_matmul(64, 64)
    assert binary.hazards == []
    assert "the accumulator" in without("WARPGROUP.DEPBAR", binary).hazards[0]
    assert "none was found in the machine code" in without("HGMMA", binary).hazards[0]
    ptx = binary.compiled.asm["ptx"]
    monkeypatch.setitem(binary.compiled.asm, "ptx", ptx.replace("fence.proxy", "// "))
    assert "no proxy fence" in without("nothing", binary).hazards[0]
