"""Each format's values, through packing, cutting and joining, and its rounding."""

import pytest
import torch

from fusedops import quantize_activation, quantize_weight
from fusedops.gemm import ops
from fusedops.gemm.formats.minifloats import E2M1, E4M3
from tests.gemm import weights
from tests.gemm.weights import FROM_CHECKPOINTS, KINDS, random_weight
from tests.support import randn

every_kind = pytest.mark.parametrize("kind", FROM_CHECKPOINTS)


def assert_holds(weight, exact):
    assert weight.shape == exact.shape
    assert torch.equal(weight.dequantize(), exact.float())


def relative_error(approximation, exact):
    return ((approximation - exact).norm() / exact.norm()).item()


def test_e4m3_rounds_as_torch_does():
    every = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16).float()
    values = every[every.isfinite() & (every != 0)]
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(E4M3.encode(values), expected.view(torch.uint8))
    assert torch.equal(E4M3.decode(expected.view(torch.uint8)), expected.float())
    assert torch.equal(E4M3.nearest(values), expected.float())


def test_e2m1_ties_go_to_the_even_code():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100])
    assert E2M1.encode(ties).tolist() == [0, 2, 2, 4, 4, 6, 6, 7]
    assert torch.equal(E2M1.decode(torch.arange(16)), weights.E2M1.float())


@every_kind
@pytest.mark.parametrize("shape", [(130, 384), (3, 5, 200), (2, 1), (0, 64)])
def test_a_weight_decodes_to_its_definition(kind, shape):
    assert_holds(*random_weight(kind, *shape))


@every_kind
@pytest.mark.parametrize("experts", [(), (3,)])
def test_shards_are_slices(kind, experts):
    weight, exact = random_weight(kind, *experts, 132, 576)
    for dim in range(exact.ndim):
        for rank in range(3):
            assert_holds(weight.shard(dim, rank, 3), exact.chunk(3, dim)[rank])


@pytest.mark.parametrize("kind", ["uint4", "uint4-act-order", "mxfp4", "fp8-channel"])
def test_a_shard_may_cut_through_groups(kind):
    weight, exact = random_weight(kind, 2, 4, 360)
    assert_holds(weight.shard(2, 1, 2).shard(2, 2, 3), exact[..., 300:])


@pytest.mark.parametrize("kind", ["nvfp4", "fp8-block"])
def test_a_shard_that_would_cut_the_activations_groups_is_refused(kind):
    with pytest.raises(ValueError, match="a slice of 72 features would cut"):
        random_weight(kind, 4, 144)[0].shard(1, 0, 2)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "int4"])
def test_joined_weights_keep_their_values(kind):
    pairs = [[random_weight(kind, n, 200) for n in (6, 2)] for _ in range(3)]
    experts = [ops.concatenate_weights([weight for weight, _ in pair]) for pair in pairs]
    exact = torch.stack([torch.cat([matrix for _, matrix in pair]) for pair in pairs])
    stacked, rows = ops.stack_weights(experts), torch.tensor([7, 0, 0, 3])
    assert_holds(stacked, exact)
    assert_holds(ops.select_rows(stacked, rows), exact[:, rows])
    assert_holds(ops.concatenate_weights([stacked, stacked]), torch.cat([exact, exact], 1))
    assert ops.can_concatenate([weight for weight, _ in pairs[0]]) == (kind != "uint4-act-order")


@every_kind
def test_torchs_default_device_changes_nothing(kind):
    weight, exact = random_weight(kind, 4, 384)
    with torch.device("meta"):
        halves = [weight.shard(1, rank, 2) for rank in range(2)]
        joined = ops.concatenate_weights(halves)
    assert_holds(joined, torch.cat(exact.chunk(2, 1)))


def test_experts_with_and_without_an_act_order_stack():
    both = weights.uint4(4, 256), weights.uint4(4, 256, group_size=32, act_order=True)
    packed, exact = zip(*both, strict=True)
    assert_holds(ops.stack_weights(packed), torch.stack(exact))


def test_joining_takes_the_largest_input_scale_and_keeps_the_bits():
    parts = [ops.with_act_bits(weights.nvfp4(2, 32, input_scale=s)[0], 16) for s in (1.0, 3.0)]
    joined = ops.concatenate_weights(parts).shard(0, 1, 2)
    assert (ops.nvfp4_parts(joined)[3].item(), joined.act_bits) == (3.0, 16)
    with pytest.raises(ValueError, match=r"parts\[1\] has format 'mxfp4', expected .* 'nvfp4'"):
        ops.concatenate_weights([joined, weights.mxfp4(2, 32)[0]])


def test_nvfp4_gives_its_parts_back():
    weight, exact = weights.nvfp4(5, 80)
    assert_holds(ops.nvfp4_weight(*ops.nvfp4_parts(weight)[:3]), exact)


def test_mxfp4_scales_may_span_the_whole_range():
    codes, scales = torch.full((1, 96), 2, dtype=torch.uint8), torch.tensor([[0, 127, 254]])
    exact = (2 ** (scales.double() - 127)).repeat_interleave(32, 1)
    assert_holds(ops.mxfp4_weight(codes, scales.byte()), exact)


@pytest.mark.parametrize(
    ("format", "bits", "error"),
    [("uint4", 4.26, 0.1), ("nvfp4", 4.51, 0.085), ("mxfp4", 4.26, 0.115), ("fp8", 8.26, 0.027)],
)
def test_size_and_error_of_rounding_to_nearest(format, bits, error):
    w = randn(2, 8, 4096)
    w[0, 0] = 0
    weight = quantize_weight(w, format=format)
    assert weight.format == format
    assert weight.nbytes * 8 / w.numel() < bits
    assert relative_error(weight.dequantize(), w) < error
    assert not weight.dequantize()[0, 0].any()
    assert quantize_weight(w.to("meta"), format=format).nbytes == weight.nbytes
    assert quantize_weight(w[:, :0], format=format).shape == (2, 0, 4096)


@pytest.mark.parametrize("format", ["uint4", "nvfp4", "mxfp4", "fp8"])
def test_samples_cut_the_error(format):
    mixing, w = randn(24, 200) * randn(200).exp(), randn(32, 200)
    samples, x = (randn(n, 24) @ mixing + randn(n, 200, std=0.5) for n in (1000, 100))
    nearest, fitted = (
        relative_error(x @ quantize_weight(w, format=format, inputs=each).dequantize().T, x @ w.T)
        for each in (None, samples)
    )
    assert fitted < 0.4 * nearest


def test_nvfp4_activations_are_rounded_as_the_format_says():
    x, weight = randn(8, 160), random_weight("nvfp4-calibrated", 1, 160)[0]
    groups = x.cpu().double().unflatten(-1, (-1, 16))
    scales = (groups.abs().amax(-1, keepdim=True) / 6 / 2e-3).to(torch.float8_e4m3fn).double()
    levels = weights.E2M1 * scales[..., None] * 2e-3
    closest = (groups[..., None] - levels).abs().argmin(-1)
    expected = (weights.E2M1[closest] * scales * 2e-3).flatten(-2).float()
    torch.testing.assert_close(quantize_activation(x, weight).dequantize().cpu(), expected)


CODES, ONES = torch.zeros(2, 64, dtype=torch.uint8), torch.ones(2, 2)
E4M3_ONES = torch.ones(2, 4).to(torch.float8_e4m3fn)
VALUES = CODES.view(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.uint4_weight(CODES + 16, ONES, group_size=32), "codes holds 16"),
        (lambda: ops.uint4_weight(CODES, ONES, group_size=64), r"scales has shape \[2, 2\]"),
        (lambda: ops.uint4_weight(CODES, ONES / 0, group_size=32), "scales holds an infinity"),
        (lambda: ops.uint4_weight(CODES, ONES, ONES.int() * 17, group_size=32), "zeros holds 17"),
        (
            lambda: ops.uint4_weight(CODES, ONES, group_size=32, g_idx=torch.arange(64)),
            "g_idx holds 63, expected 0 to 1",
        ),
        (lambda: ops.mxfp4_weight(CODES, ONES.byte() * 255), "scales holds 255"),
        (lambda: ops.nvfp4_weight(CODES, E4M3_ONES, torch.ones(3)), "global_scale has shape"),
        (
            lambda: ops.nvfp4_weight(CODES, E4M3_ONES, ONES[0], input_scale=torch.zeros(1)),
            "input_scale is 0.0",
        ),
        (lambda: ops.fp8_weight(VALUES, ONES, block=(1, 48)), "a multiple of 32"),
        (lambda: ops.fp8_weight(VALUES, ONES[0], act_bits=4), "act_bits is 4, expected 8 or 16"),
        (lambda: ops.fp8_weight((CODES + 255).view(VALUES.dtype), ONES[0]), "holds 127"),
        (lambda: quantize_weight(ONES, format="nf4"), "format is 'nf4'"),
        (lambda: quantize_weight(ONES, format="nvfp4", group_size=64), "group_size is 64"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
