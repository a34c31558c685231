import pytest
import torch

from fusedops.moe import reference
from tests.support import DEVICE, counted

sort = pytest.importorskip("fusedops.moe.kernels.sort", reason="needs Triton")


def check_sort(ids, experts):
    result, expected = sort.sort_assignments(ids, experts), reference.sort_assignments(ids, experts)
    routed = int((expected.row_of_assignment >= 0).sum())
    assert torch.equal(result.offsets, expected.offsets)
    assert torch.equal(result.row_of_assignment, expected.row_of_assignment)
    assert torch.equal(result.assignment_of_row[:routed], expected.assignment_of_row[:routed])


@pytest.mark.parametrize(
    ("tokens", "experts"), [(0, 4), (5, 0), (7, 3), (256, 32), (257, 130), (2400, 1024)]
)
def test_the_sort_is_stable_and_skips_ids_out_of_range(kernels, tokens, experts):
    check_sort(torch.randint(-2, experts + 2, (tokens, 4)).to(DEVICE), experts)


def test_a_span_of_several_blocks_and_an_expert_with_nearly_every_assignment(kernels, monkeypatch):
    monkeypatch.setattr(sort, "_MAX_SPANS", 2)
    ids = torch.randint(0, 200, (2300, 2), dtype=torch.int32).clamp(max=5)
    check_sort(ids.to(DEVICE), 6)


@pytest.mark.parametrize("experts", [8, 512])
def test_each_id_is_read_twice_however_many_experts_there_are(kernels, experts):
    ids = torch.randint(0, experts, (512, 8), dtype=torch.int32)
    with counted() as launches:
        sort.sort_assignments(ids, experts)
    assert [launch.total.loaded["ids"] for launch in launches] == [ids.nbytes] * 2
