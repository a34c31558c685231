import pytest
import torch
import torch.nn.functional as F

from fusedops.gemm.ops import gated_linear
from tests.support import check_against_plain, counted, every_dtype, randn


def plain(x, weight, bias=None, activation=F.silu):
    gate, up = F.linear(x, weight, bias).chunk(2, -1)
    return activation(gate) * up


@every_dtype
@pytest.mark.parametrize(("tokens", "width", "features"), [(1, 64, 256), (17, 35, 200), (70, 8, 8)])
def test_equals_the_gemm_and_then_swiglu(backend, dtype, tokens, width, features):
    x = randn(tokens, features + 8, dtype=dtype)[:, 8:]
    weight = randn(2 * width, features, dtype=dtype, std=features**-0.5)
    check_against_plain(gated_linear, plain, x, weight, randn(2 * width, dtype=dtype))


def test_a_wide_layer_with_another_activation(backend):
    check_against_plain(
        lambda x, weight: gated_linear(x, weight, activation="gelu"),
        lambda x, weight: plain(x, weight, activation=F.gelu),
        randn(3, 72, dtype=torch.bfloat16),
        randn(8460, 72, dtype=torch.bfloat16, std=0.1),
    )


def test_it_reads_the_weight_once_and_stores_only_the_activation(kernels):
    x, weight = torch.randn(4, 256).bfloat16(), torch.randn(128, 256).bfloat16()
    with counted() as launches:
        y = gated_linear(x, weight)
    (launch,) = launches
    assert launch.total.loaded["w"] == launch.total.prefetched["w"] == weight.nbytes
    assert launch.total.stored == {"y": y.nbytes}


@pytest.mark.parametrize(
    ("shape", "message"), [((3, 8), r"expected \[2 I, K\]"), ((4, 9), r"expected \[N, K=8\]")]
)
def test_bad_input(shape, message):
    with pytest.raises(ValueError, match=message):
        gated_linear(randn(1, 8), randn(*shape))
