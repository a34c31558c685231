"""Planted faults that a GPU would suffer from, and that the interpreter must show."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedops.runtime.interpreter import OutOfBoundsError, count_launches, interpret


@triton.jit
def copy(source, target, source_shift, target_shift, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(target + target_shift + lanes, tl.load(source + source_shift + lanes))


@pytest.mark.parametrize(
    ("shifts", "message"),
    [
        ((1, 0), r"copy: load by program \(0, 0, 0\) outside source \[8\], at element offset 8"),
        ((-1, 0), r"load .* outside source \[8\], at element offset -1"),
        ((0, 1), r"store .* outside target \[8\], at element offset 8"),
        ((8, 0), r"load .* outside source"),  # inside the other argument
    ],
)
def test_an_access_outside_its_argument_raises_before_it_happens(shifts, message):
    memory = torch.arange(32.0)
    with pytest.raises(OutOfBoundsError, match=message):
        interpret(copy, (1,), memory[8:16], memory[16:24], *shifts, 8)
    assert torch.equal(memory, torch.arange(32.0))


def test_the_gap_in_a_strided_view_is_outside_it():
    view, target = torch.zeros(3, 4, 8)[:, :2, :4], torch.zeros(4)
    for inside in (0, 8, 32, 72):
        interpret(copy, (1,), view, target, inside, 0, 4)
    for outside in (2, 4, 16, 24, 80):
        with pytest.raises(OutOfBoundsError):
            interpret(copy, (1,), view, target, outside, 0, 4)


def test_an_empty_tensor_has_no_elements():
    with pytest.raises(OutOfBoundsError):
        interpret(copy, (1,), torch.zeros(4)[:0], torch.zeros(1), 0, 0, 1)


@triton.jit
def read_row(matrix, out, row, WIDE: tl.constexpr):
    pointer, stride = matrix
    if WIDE:
        row = row.to(tl.int64)
    tl.store(out, tl.load(pointer + row * stride))


def test_a_32_bit_offset_overflows():
    matrix, out = torch.empty(2**11 + 1, 2**20, dtype=torch.int8), torch.zeros(1, dtype=torch.int8)
    matrix[-1, 0] = 7
    interpret(read_row, (1,), (matrix, 2**20), out, 2**11, True)
    assert out.item() == 7
    with pytest.raises(OutOfBoundsError):
        interpret(read_row, (1,), (matrix, 2**20), out, 2**11, False)


def test_an_argument_of_one_is_a_constant_without_methods():
    with pytest.raises(AttributeError, match="'to'"):
        interpret(read_row, (1,), (torch.zeros(2, 2), 2), torch.zeros(1), 1, True)


@triton.jit
def reach(a, b, shift, HOW: tl.constexpr):
    if HOW == "atomic":
        tl.atomic_add(a + shift, 1)
    elif HOW == "cas":
        tl.atomic_cas(a + shift, 0, 1)
    elif HOW == "bitcast":
        tl.load(a.to(tl.pointer_type(tl.int8)) + 4 * shift)
    elif HOW == "integer":
        tl.load((a.to(tl.int64) + 4 * shift).to(tl.pointer_type(tl.int32)))
    else:
        tl.load(tl.where(shift > 0, a, b) + shift)


@pytest.mark.parametrize("how", ["atomic", "cas", "bitcast", "integer", "where"])
def test_no_kind_of_access_escapes(how):
    memory = torch.zeros(16, dtype=torch.int32)
    interpret(reach, (1,), memory[:4], memory[8:], 3, how)
    with pytest.raises(OutOfBoundsError):
        interpret(reach, (1,), memory[:4], memory[8:], 4, how)


@triton.jit
def sum_without_other(x, out, size):
    lanes = tl.arange(0, 8)
    tl.store(out, tl.sum(tl.load(x + lanes, lanes < size)))


def test_masked_lanes_without_a_value_are_nan():
    out = torch.zeros(1)
    interpret(sum_without_other, (1,), torch.ones(5), out, 5)
    assert out.isnan()


@triton.jit
def python_and(out):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, 1, lanes > 2 and lanes < 5)


def test_a_block_is_not_taken_for_true():
    with pytest.raises(TypeError, match="no truth value"):
        interpret(python_and, (1,), torch.zeros(8))


def test_a_grid_too_tall_for_a_gpu_is_refused():
    with pytest.raises(ValueError, match="65535"):
        interpret(python_and, (1, 65536), torch.zeros(8))


@triton.jit
def matmul(a, b, out, rows):
    lanes = tl.arange(0, 16)
    square = lanes[:, None] * 16 + lanes[None, :]
    left = tl.load(a + square, lanes[:, None] < rows, other=0.0)
    for _ in range(tl.program_id(0) + 1):
        tl.store(out + square, tl.dot(left, b.load([0, 0])))


def test_bytes_and_flops_are_counted_by_program_and_argument():
    a, b = torch.ones(2, 16, 16, dtype=torch.bfloat16)
    with count_launches() as launches:
        interpret(
            matmul, (2,), a, TensorDescriptor.from_tensor(b, [16, 16]), torch.zeros(16, 16), 3
        )
    (launch,) = launches
    assert launch.kernel == "matmul"
    assert [work.flops for work in launch.programs.values()] == [2 * 16**3, 4 * 16**3]
    assert launch.total.loaded == {"a": 2 * 3 * 16 * 2, "b": 3 * 256 * 2}
    assert launch.total.stored == {"out": 3 * 256 * 4}


def test_triton_is_left_as_it_was_even_after_an_error():
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, JITFunction)
    before = [dict(vars(owner)) for owner in owners], set(globals())
    with pytest.raises(OutOfBoundsError):
        interpret(copy, (1,), torch.zeros(4), torch.zeros(8), 0, 0, 8)
    assert ([dict(vars(owner)) for owner in owners], set(globals())) == before
