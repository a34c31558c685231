"""The machine code of Hopper's persistent GEMM, and its choice of tiles. No GPU is needed."""

import json
import os
import re

import pytest
import torch

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.gemm.configs import gemm_config
from fusedops.gemm.formats.tensors import unwrap_weight
from fusedops.gemm.noise import noise_weight
from fusedops.gemm.sm90_configs import PersistentConfig, persistent_config, round_tokens
from fusedops.runtime import tables
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.trials import forced_verdict
from tests.support import needs_triton, slow_after

H100 = KNOWN_DEVICES["sm_90"]
UP, DOWN = (28672, 4096), (4096, 14336)  # Llama-3-8B's [N, K]
UINT4, FP8 = {"format": "uint4"}, {"format": "fp8"}


def compiled(options, act_bits, m=4096, dtype=torch.bfloat16, has_bias=False):
    from fusedops.devtools.offline import compile_for

    make = Inputs("meta", dtype)
    x, weight = make.normal(m, DOWN[1]), fusedops.quantize_weight(make.weight(*DOWN), **options)
    bias, start = make.normal(DOWN[0]) if has_bias else None, sum(os.times()[:4])
    with compile_for("sm_90") as binaries, forced_verdict(True):
        fusedops.quantized_linear(x, weight, bias, act_bits=act_bits)
    assert sum(os.times()[:4]) - start < 15  # seconds of CPU time, with those of ptxas
    binary = binaries[-1]
    assert (binary.name, binary.hazards) == ("persistent_gemm_kernel", [])
    assert len(binary.tensor_loops) == 2  # one for each warp group
    for loop in binary.tensor_loops:
        assert not [op for op in loop if op.startswith(("LDL", "STL", "STS", "CALL", "MUFU"))]
    return binary


def count(loop, *prefixes):
    return sum(number for op, number in loop.items() if op.startswith(prefixes))


# For a warp group's 16,384 results and one K block: its instructions, wgmmas and waits for them.
@needs_triton
@pytest.mark.parametrize(
    ("options", "act_bits", "budget", "wgmmas", "waits"),
    slow_after(
        2, ({}, 4, 220, 8, 2), (UINT4, 16, 358, 16, 4), (FP8 | {"group_size": None}, 8, 192, 8, 2)
    ),
    ids=["w4a4", "w4a16", "fp8-by-channel"],
)
def test_a_main_loop_keeps_its_budget(options, act_bits, budget, wgmmas, waits):
    binary = compiled(options, act_bits)
    for loop in binary.tensor_loops:
        assert loop.total() <= budget
        assert count(loop, "HGMMA", "IGMMA", "QGMMA") == wgmmas
        assert count(loop, "WARPGROUP.DEPBAR") == waits
        assert not count(loop, "LDG")
    assert binary.programs == H100.num_sms
    assert [bool(binary.count((op,))) for op in ("STSM", "UTMASTG", "STG")] == [True, True, False]


@needs_triton
def test_fp8_in_blocks_branches_past_the_second_multiply():
    from fusedops.devtools import sass

    code = sass.parse(compiled(FP8, 8).assembly)
    first = next(index for index, each in enumerate(code) if each.opcode.startswith("QGMMA"))
    index_of = {each.address: index for index, each in enumerate(code)}
    jumps = {index: index_of.get(each.target) for index, each in enumerate(code) if each.target}
    end = next(index for index, to in jumps.items() if to is not None and to <= first < index)

    def paths(index):
        """The length of each way from here to the loop's end."""
        fork = next((each for each in range(index, end) if index < jumps.get(each, 0) <= end), None)
        if fork is None:
            return {end + 1 - index}
        onward = paths(jumps[fork]) | (paths(fork + 1) if code[fork].falls_through else set())
        return {fork + 1 - index + length for length in onward}

    lengths = paths(jumps[end])
    assert min(lengths) <= 225  # in blocks of 128 x 128
    assert max(lengths) <= 390  # in groups of 1 x 128


@needs_triton
def test_w4a4_unpacks_the_next_k_block_before_it_drains():
    text = compiled({}, 4).assembly
    between = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", text, re.DOTALL)
    assert len(between) == 2
    for sass in between:
        assert "GMMA" not in sass
        assert len(re.findall(r"\bIMAD R", sass)) >= 16


@needs_triton
@pytest.mark.parametrize(
    ("options", "act_bits", "m"),
    slow_after(
        0,
        (UINT4, 16, 256),
        (UINT4 | {"group_size": 32}, 16, 4096),
        ({"group_size": 32, "scales": "float"}, 16, 4096),
        ({"group_size": 32}, 4, 128),
        ({"format": "mxfp4"}, 16, 4096),
        (FP8 | {"group_size": 32}, 8, 4096),
    ),
)
def test_no_other_variant_spills_in_its_loop_or_is_serialized(options, act_bits, m):
    for loop in compiled(options, act_bits, m, torch.float16, True).tensor_loops:
        groups = 128 // options.get("group_size", 128) if act_bits == 8 else 1
        wgmmas = count(loop, "HGMMA", "IGMMA", "QGMMA")
        assert count(loop, "WARPGROUP.DEPBAR") <= max(wgmmas // 2, groups)


@pytest.mark.parametrize("m", [128, 256, 512, 4096])
@pytest.mark.parametrize("shape", [UP, DOWN])
def test_the_rule_keeps_most_sms_busy_and_splits_k_only_for_that(m, shape):
    config = persistent_config(m, *shape, 8, 4, 256, H100)
    tiles = m // 128 * (shape[0] // config.block_n)
    assert tiles * config.split_k >= 0.8 * H100.num_sms
    assert config.split_k == 1 or tiles * config.split_k <= H100.num_sms
    assert m < 4096 or config == PersistentConfig(256, 1)


@pytest.mark.parametrize("n", [128, 256, 512])
def test_a_long_call_with_few_channels_does_not_split_k(n):
    config = persistent_config(round_tokens(100_000), n, 8192, 16, 4, 256, H100)
    assert config == PersistentConfig(min(n, 256), 1)


def meta_weight(n, k, **options):
    return fusedops.quantize_weight(Inputs("meta", torch.bfloat16).weight(n, k), **options)


@needs_triton
@pytest.mark.parametrize(
    ("m", "shape", "dequantizes", "expected"),
    [
        (128, (57344, 8192), False, (128, 57344)),  # Llama-3-70B's, whole
        (128, (8192, 28672), False, (128, 8192)),
        (1024, (8192, 28672), True, (1024, 4096)),
        (8192, UP, False, (2048, 28672)),
        (8192, UP, True, (8192, 4096)),
        (10**6, (128256, 4096), False, (1024, 65536)),
    ],
)
def test_a_trial_cuts_only_what_does_not_fit_and_favours_neither_kernel(
    m, shape, dequantizes, expected
):
    from fusedops.gemm.kernels.sm90_gemm import noise_sizes

    assert noise_sizes(m, unwrap_weight(meta_weight(*shape, **UINT4)), dequantizes) == expected


@needs_triton
def test_a_verdict_against_the_portable_kernel_does_not_stand_for_one_against_cublas(monkeypatch):
    from fusedops.devtools.offline import compile_for
    from fusedops.gemm.kernels import sm90_gemm

    shapes, weight = [], meta_weight(*DOWN, **UINT4)
    monkeypatch.setattr(
        sm90_gemm.TRIAL, "run", lambda like, shape, x, *_: shapes.append(shape) or x
    )
    with compile_for("sm_90"):
        for m in (600, 1023, 1024):
            fusedops.quantized_linear(Inputs("meta", torch.bfloat16).normal(m, DOWN[1]), weight)
    assert shapes[0] == shapes[1] != shapes[2]


def test_fp8_noise_takes_the_longer_path_in_all_blocks_but_one():
    w = unwrap_weight(fusedops.quantize_weight(torch.randn(8, 128), **FP8))
    blocks = noise_weight(torch.Generator(), w, 512).group_scales.view(4, 128)
    assert (blocks == blocks[:, :1]).all(1).tolist() == [False, True, False, False]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("choice", [{"gluon": True}, {"widen": "int8", "block_n": 256}])
def test_a_table_that_chose_a_replaced_kernel_opens_whole(choice):
    usual = {"block_m": 256, "block_n": 128, "group_m": 2, "widen": "", "gluon": False}
    shapes = "m=256 n=4096 k=4096 float_scales=0", "m=256 n=8192 k=4096 float_scales=0"
    entries = {"w4a4_gemm": {shapes[0]: usual | choice, shapes[1]: usual}}
    stored = {"format": tables.FORMAT, "version": 2, "card": H100.name, "entries": entries}
    tables.user_table_path(H100.name).write_text(json.dumps(stored))
    replaced, kept = ((256, n, 4096, 0, H100) for n in (4096, 8192))
    assert gemm_config(*replaced) == gemm_config.rule(*replaced)
    assert gemm_config(*kept).group_m == 2
