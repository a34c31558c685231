"""The decode GEMM's values, on a GPU or a simulated one."""

import contextlib

import pytest
import torch

import gpusim
from fusedops import quantize_activation, quantize_weight, quantized_linear
from fusedops.gemm.formats.tensors import unwrap_weight
from fusedops.gemm.ops import gated_linear
from fusedops.runtime.pdl import constant_weights
from fusedops.runtime.trials import forced_verdict
from fusedops.runtime.tuning import forced, lookups_of
from tests.gemm.test_gated import plain as plain_gated
from tests.gemm.test_linear import check_weight_only
from tests.gemm.test_w4a4 import check_gemm
from tests.gemm.weights import random_weight
from tests.simulated.support import assert_passes_on
from tests.support import check_against_plain, randn, slow_after, slow_except

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels")]

BF16, FP16 = torch.bfloat16, torch.float16
LONG = 7 * 1024 + 384  # more steps than any ring has stages, and a last one for three warps


@contextlib.contextmanager
def decode_kernel():
    """The block must meet a decode GEMM's trial, and runs that kernel in a random order."""
    order = gpusim.interleaved(seed=3) if gpusim.simulated_card() else contextlib.nullcontext()
    with forced_verdict(True) as trials, order:
        yield
    assert any("decode" in name for name in trials)


@pytest.mark.parametrize(
    ("tokens", "k", "bits", "dtype", "options"),
    slow_after(
        2,
        (16, LONG, 4, BF16, {}),
        (3, 1152, 4, FP16, {"scales": "float"}),
        (1, 2048, 8, FP16, {"group_size": 32}),
        (9, 77, 4, torch.float32, {"group_size": None}),
        (16, LONG, 4, BF16, {"scales": "float", "group_size": 32}),
        (8, 640, 8, BF16, {"scales": "float", "group_size": 128}),
    ),
    ids=str,
)
def test_int8_activations(tokens, k, bits, dtype, options):
    weight = quantize_weight(randn(38, k) * randn(k).exp() * k**-0.5, **options)
    x, bias = randn(tokens, k, dtype=dtype), randn(2 * 38, dtype=dtype)[::2]
    with decode_kernel():
        result = check_gemm(x, weight, bias, bits)
    if "scales" not in options:  # whose sums are exact in any order
        with forced_verdict(False):
            assert torch.equal(result, quantized_linear(x, weight, bias, act_bits=bits))


@pytest.mark.parametrize(
    ("kind", "tokens", "k", "dtype"),
    slow_after(
        3,
        ("uint4", 16, LONG, BF16),
        ("uint4-act-order", 2, 1088, FP16),
        ("int4", 1, 2048, BF16),
        ("mxfp4", 16, 1184, BF16),
        ("mxfp4", 1, 2048, FP16),
        ("uint4-g32-bf16", 11, 1184, BF16),
        ("uint4-g64-fp32", 8, LONG, FP16),
        ("uint4-channel", 1, 100, BF16),
        ("int4-g32", 16, 1184, FP16),
        ("int4-g32", 3, 256, BF16),
        ("int4-float", 5, 1152, BF16),
        ("int4-float-g32", 9, 1184, FP16),
    ),
    ids=str,
)
def test_16_bit_activations(kind, tokens, k, dtype):
    with decode_kernel():
        check_weight_only(*random_weight(kind, 38, k), randn(tokens, k, dtype=dtype))


@pytest.mark.parametrize(
    ("tokens", "width", "k", "dtype", "activation"),
    slow_after(1, (3, 19, 2112, BF16, "silu"), (16, 32, 2048, FP16, "gelu")),
    ids=str,
)
def test_a_gated_layer(tokens, width, k, dtype, activation):
    weight = randn(2 * width, k + 16, dtype=dtype, std=k**-0.5)[:, 16:]
    with decode_kernel():
        check_against_plain(
            lambda x, w, bias: gated_linear(x, w, bias, activation),
            lambda x, w, bias: plain_gated(x, w, bias, getattr(torch.nn.functional, activation)),
            randn(tokens, k, dtype=dtype), weight, randn(2 * width, dtype=dtype),
        )  # fmt: skip


def test_an_unaligned_input_with_leading_dimensions():
    (weight, exact), x = random_weight("uint4", 38, LONG), randn(3, 4, LONG + 3, dtype=BF16)
    with decode_kernel():
        check_weight_only(weight, exact, x[..., 3:])


def test_a_nan_stays_in_its_own_token():
    (weight, _), x = random_weight("uint4", 38, LONG), randn(10, LONG, dtype=BF16)
    x[-1, -1] = torch.nan  # in the row that pads the tile
    with decode_kernel():
        y = quantized_linear(x, weight, randn(38, dtype=BF16))
    assert y[-1].isnan().all()
    assert y[:-1].isfinite().all()


@pytest.mark.parametrize("in_graph", slow_except([True, False], True))
@pytest.mark.parametrize(
    ("form", "is_fenced"), [("int4", False), ("uint4", False), ("uint4", True)]
)
def test_a_weight_that_was_just_overwritten_is_read_whole(form, is_fenced, in_graph):
    """On a card the copy takes far longer than a launch, so an early load would meet old codes."""
    (n, k), rounds = ((38, LONG), 1) if gpusim.simulated_card() else ((8192, 8192), 20)
    weight, *sources = (quantize_weight(randn(n, k), format=form) for _ in range(3))
    x, bias = randn(16, k, dtype=BF16), randn(2 * n, dtype=BF16)[::2]

    def overwrite_and_multiply(source):
        own, new = unwrap_weight(weight), unwrap_weight(source)
        for name in ("row_scales", "group_scales", "codes"):
            getattr(own, name).copy_(getattr(new, name))
        with constant_weights(x) if is_fenced else contextlib.nullcontext():
            return quantized_linear(x, weight, bias)

    with decode_kernel():
        expected = [quantized_linear(x, source, bias) for source in sources]
        results = [overwrite_and_multiply(source) for source in sources * rounds]
        if in_graph:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                results = [overwrite_and_multiply(source) for source in sources * rounds]
            graph.replay()
    assert all(map(torch.equal, results, expected * rounds))


@pytest.mark.slow
def test_every_candidate_gives_the_same_bits():
    weight, x = quantize_weight(randn(64, LONG)), randn(2, LONG, dtype=BF16)
    with decode_kernel():
        expected, lookups = (
            quantized_linear(x, weight),
            lookups_of(lambda: quantized_linear(x, weight)),
        )
        (lookup,) = (each for each in lookups if each.kernel == "decode_gemm")
        assert len(lookup.candidates()) > 1
        for config in lookup.candidates():
            with forced(lookup, config):
                assert torch.equal(quantized_linear(x, weight), expected), config


@pytest.mark.simulator
@pytest.mark.parametrize("wait", ["cp.async.wait_group", "bar.sync"])
def test_it_fails_without_either_kind_of_wait(wait):
    (weight, _), x = random_weight("uint4", 38, LONG), randn(16, LONG, dtype=BF16)
    with decode_kernel(), gpusim.omitting(wait), pytest.raises(RuntimeError, match="decode_gemm"):
        quantized_linear(x, weight, randn(38, dtype=BF16))


@pytest.mark.simulator
def test_it_reads_each_weight_once_and_stores_nothing_but_the_result():
    weight = quantize_weight(randn(64, 2048 + 256))
    x, w = quantize_activation(randn(5, 2048 + 256, dtype=BF16), weight), unwrap_weight(weight)
    with decode_kernel(), gpusim.count_launches() as launches:
        y = quantized_linear(x, weight)
    (launch,) = launches
    assert (launch.kernel, launch.grid) == ("decode_gemm_kernel", (2, 1, 1))
    assert launch.loaded_from(w.codes) == w.codes.nbytes
    # The two warps that share a word of scales each copy it.
    assert launch.loaded_from(w.group_scales) == 2 * w.group_scales.nbytes
    assert launch.stored.total() == launch.stored_to(y) == y.nbytes


@pytest.mark.simulator
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind",
    slow_except(
        ["int4", "uint4-act-order", "uint4-g64-fp32", "int4-float", "mxfp4", "dense"], "int4"
    ),
)
def test_it_wins_its_trial_by_default_and_stays_out_of_deterministic_mode(request, kind):
    x = randn(2, 256, dtype=FP16)
    weight = randn(32, 256, dtype=FP16) if kind == "dense" else random_weight(kind, 32, 256)[0]

    def last_kernel():
        with gpusim.count_launches() as launches:
            (gated_linear if kind == "dense" else quantized_linear)(x, weight)
        return launches[-1].kernel

    assert last_kernel() == "decode_gemm_kernel"
    request.getfixturevalue("deterministic")
    assert last_kernel() in ("w4a4_gemm_kernel", "float_gemm_kernel", "gated_linear_kernel")


@pytest.mark.simulator
@pytest.mark.slow
def test_a_card_with_no_pdl_and_little_shared_memory():
    cases = "(int8_activations and 7552 and not scales) or uint4-16 or 3-19 or fills"
    assert_passes_on("3090", __file__, "tests/moe/test_decode_gemm.py", "-k", cases)
