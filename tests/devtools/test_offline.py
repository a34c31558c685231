"""The offline compiler's verdicts, on kernels with planted faults."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import driver

import fusedops
from fusedops.devtools.offline import compile_for
from fusedops.runtime.launch import launch
from tests.devtools.support import bulk_load_share


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def compiled(kernel, *args, arch="sm_90", **options):
    with compile_for(arch) as binaries:
        launch(kernel, (1,), *args, **options)
    return binaries[0]


@triton.jit
def copy(source, target, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(target + lanes, tl.load(source + lanes))


@triton.jit
def matmul(a, b, out, K, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, steps = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, 64)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, 64):
        left = tl.load(a + rows[:, None] * K + start + steps[None, :])
        right = tl.load(b + columns[None, :] * K + start + steps[:, None])
        sums = tl.dot(left, right, sums)
    tl.store(out + rows[:, None] * COLUMNS + columns[None, :], sums)


def compiled_matmul(rows, columns, **options):
    return compiled(matmul, meta(1), meta(1), meta(1), 1024, rows, columns, **options)


def test_a_misaligned_view_shows_as_narrow_loads():
    aligned, misaligned = (compiled(copy, meta(2048)[i:], meta(1024), 1024) for i in (0, 1))
    assert (bulk_load_share(aligned), bulk_load_share(misaligned)) == (1, 0)
    assert aligned.instructions["LDG.E.128"] == 1
    assert misaligned.instructions["LDG.E.U16"] == 8


def test_too_large_a_tile_shows_as_a_spill():
    assert compiled_matmul(64, 64).spill_bytes == 0
    oversized = compiled_matmul(32, 256, num_warps=1, num_stages=1)
    assert oversized.spill_bytes > 0
    assert oversized.registers == 255


def test_too_short_a_tile_or_too_old_a_card_loses_wgmma():
    assert compiled_matmul(64, 64).uses_wgmma
    assert not compiled_matmul(16, 64).uses_wgmma
    assert not compiled_matmul(64, 64, arch="sm_80").uses_wgmma


def test_too_deep_a_pipeline_is_refused():
    with pytest.raises(ValueError, match=r"matmul needs \d+ bytes of shared memory, and sm_89 has"):
        compiled_matmul(64, 64, arch="sm_89", num_stages=9)


def test_amd():
    binary = compiled_matmul(64, 64, arch="gfx942")
    assert any(opcode.startswith("v_mfma") for opcode in binary.instructions)
    assert binary.spill_bytes == 0 < binary.registers


def test_ops_compile_only_inside_the_block_and_leave_the_driver_alone():
    before = driver._active
    with compile_for("sm_90") as binaries:
        fusedops.swiglu(meta(4, 64))
        assert fusedops.swiglu(torch.zeros(2)).item() == 0
    fusedops.swiglu(meta(4, 64))
    assert [binary.name for binary in binaries] == ["swiglu_kernel"]
    assert driver._active is before


def test_an_unknown_card_is_named():
    with pytest.raises(ValueError, match="arch is 'sm_12'"), compile_for("sm_12"):
        pass


def test_the_other_limits_of_a_launch_are_checked():
    with compile_for("sm_90"), pytest.raises(ValueError, match="65536 programs along y"):
        launch(copy, (1, 65536), meta(1024), meta(1024), 1024)
    with pytest.raises(ValueError, match="2048 threads"):
        compiled(copy, meta(1024), meta(1024), 1024, num_warps=64)


def test_too_much_tensor_memory_is_refused():
    with pytest.raises(ValueError, match=r"needs \d+ columns of tensor memory, and sm_100 has 512"):
        compiled_matmul(512, 256, arch="sm_100", num_warps=8, num_stages=1)
