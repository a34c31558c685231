import pytest
import torch

from fusedops import rope
from fusedops.runtime.registry import trusted_arguments
from tests.attention.plain import plain_rope
from tests.support import check_against_plain, every_dtype, ints, randn


def check(q, k, positions, rotated, interleaved=False):
    angles = randn(50, rotated // 2)
    tables = (positions, angles.cos(), angles.sin())
    check_against_plain(
        lambda q, k: rope(q, k, *tables, interleaved=interleaved),
        lambda *pair: tuple(plain_rope(x, *tables, interleaved) for x in pair),
        q, k, gradients=True,
    )  # fmt: skip


@every_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("q_heads", "k_heads", "head_dim", "rotated"),
    [(9, 3, 64, 64), (40, 1, 128, 128), (2, 2, 80, 20)],
)
def test_outputs_and_gradients(backend, dtype, interleaved, q_heads, k_heads, head_dim, rotated):
    q, k = randn(3, q_heads, head_dim, dtype=dtype), randn(3, k_heads, head_dim, dtype=dtype)
    check(q, k, ints([49, 0, 7]), rotated, interleaved)


def test_slices_of_one_projection_and_64_bit_positions(backend):
    q, k, _ = randn(4, 8, 32).split([4, 2, 2], dim=1)
    check(q, k, ints([3, 0, 1, 0, 4, 0, 1, 0], torch.int64)[::2], 32)


def test_no_tokens(backend):
    check(randn(0, 2, 16), randn(0, 1, 16), ints([]), 16)


def test_an_unchecked_position_reads_nothing(kernels):
    x, table = torch.ones(2, 1, 8), torch.ones(4, 4)
    with trusted_arguments():
        q, _ = rope(x, x, torch.tensor([-1, 4]), table, table)
    assert not q.any()


def test_bad_input(checked):
    x, table = randn(2, 1, 8), randn(4, 4)
    with pytest.raises(ValueError, match="positions holds 4, expected 0 to 3"):
        rope(x, x, ints([0, 4]), table, table)
    with pytest.raises(ValueError, match=r"cos's last dimension.* is 8, expected 1 to 4"):
        rope(x, x, ints([0, 1]), randn(4, 8), randn(4, 8))
    with pytest.raises(ValueError, match=r"positions has shape \[1\], expected \[T=2\]"):
        rope(x, x, ints([0]), table, table)
