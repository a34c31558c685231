"""What the decode GEMM compiles to, at the size of Llama-3-8B's down projection."""

import resource

import pytest
import torch

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.gemm.ops import gated_linear
from fusedops.moe.call import ActBits, MoeCall
from fusedops.moe.kernels import sm80_decode_trials
from fusedops.runtime.pdl import constant_weights
from fusedops.runtime.trials import forced_verdict
from tests.devtools.support import checked, workload_named
from tests.support import slow_after

N, K = 4096, 14336


def decode_binary(tokens, act_bits, options, arch="sm_90"):
    """Without `options`, the weight is dense."""
    make = Inputs("meta")
    x, w = make.normal(tokens, K), make.weight(N, K)
    with compile_for(arch) as binaries, forced_verdict(True), constant_weights(x):
        if options is None:
            gated_linear(x, w)
        else:
            weight = fusedops.quantize_weight(w, **options)
            fusedops.quantized_linear(x, weight, act_bits=act_bits)
    binary = checked(binaries)[-1]
    assert binary.name == "decode_gemm_kernel"
    assert not [op for op in binary.main_loop if op.startswith(("LDL", "STL"))]
    assert binary.spill_bytes == 0 or arch == "sm_100"  # where two registers spill around the loop
    assert binary.programs_per_sm >= 2  # or the next layer could not load beside this one
    return binary


@pytest.mark.parametrize(
    ("tokens", "act_bits", "options", "budget"),
    slow_after(
        2,
        (1, 4, {}, 226),
        (16, 16, {"format": "uint4"}, 355),
        (16, 4, {}, 243),
        (1, 16, {"format": "uint4"}, 319),
    ),
    ids=str,
)
def test_a_warps_instructions_for_4096_weights(tokens, act_bits, options, budget):
    loop = decode_binary(tokens, act_bits, options).main_loop
    steps = loop["LDS.128"] / 4  # a lane reads 64 bytes of codes in each
    assert 0 < loop.total() / steps <= budget
    assert not [op for op in loop if op.startswith(("STS", "SHFL", "ATOM", "I2F", "MUFU"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "act_bits", "options", "arch"),
    [
        (16, 16, None, "sm_90"),
        (16, 16, {}, "sm_90"),
        (16, 16, {"format": "mxfp4"}, "sm_90"),
        (1, 16, {"format": "mxfp4"}, "sm_90"),
        (16, 4, {"scales": "float"}, "sm_90"),
        (8, 4, {"scales": "float", "group_size": 32}, "sm_90"),
        (16, 16, {"scales": "float", "group_size": 32}, "sm_90"),
        (16, 16, {"format": "uint4", "group_size": 64}, "sm_90"),
        (16, 16, {"format": "uint4", "group_size": 32}, "sm_90"),
        (16, 4, {}, "sm_80"),
        (16, 16, {"format": "uint4"}, "sm_86"),
        (8, 16, None, "sm_89"),
        (1, 16, {"format": "uint4"}, "sm_100"),
        (1, 4, {}, "sm_120"),
    ],
    ids=str,
)
def test_other_formats_and_cards_keep_their_loops_in_registers(tokens, act_bits, options, arch):
    assert decode_binary(tokens, act_bits, options, arch).count(("HMMA", "IMMA"))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["1-tokens-forward", "16-tokens-w4a8"])
def test_two_of_the_experts_programs_fit_on_an_sm(case):
    with compile_for("sm_90") as binaries, forced_verdict(True):
        workload_named(f"fused_moe/qwen3-30b-a3b/{case}").prepare(Inputs("meta"))()
    gemms = [each for each in checked(binaries) if each.name.startswith("experts_")]
    assert [(each.spill_bytes, each.programs_per_sm >= 2) for each in gemms] == [(0, True)] * 2


@pytest.mark.parametrize(
    ("experts", "top_k", "room", "tokens"),
    [(8, 2, 1, 2), (256, 8, 3, 1), (256, 8, 11, 5), (128, 8, 110, 16), (128, 8, 128, 16)],
)
def test_a_trial_with_fewer_experts_still_reads_each_once(
    monkeypatch, experts, top_k, room, tokens
):
    """Mixtral in bf16 has room for one expert, which all 32 assignments would read four times."""
    x, ids = torch.zeros(16, 8), torch.zeros(16, top_k, dtype=torch.int32)
    weights, block_m = (torch.zeros(experts, 16, 8), torch.zeros(experts, 8, 8)), 8
    monkeypatch.setattr(sm80_decode_trials, "NOISE_BYTES", room * sum(w[0].nbytes for w in weights))
    call = MoeCall(ids.float(), None, None, ids, "silu", False)
    x, _, w_down, call, *_ = sm80_decode_trials._FLOAT_TRIAL.noise(
        torch.Generator().manual_seed(0), x, *weights, call, ActBits(16, 16), block_m
    )
    assert call.ids.flatten().bincount().max() <= block_m
    assert (len(w_down), len(x), call.ids.shape) == (room, tokens, (tokens, top_k))


@pytest.mark.slow
def test_the_longest_loop_compiles_in_15_seconds(monkeypatch, tmp_path):
    def cpu_seconds():
        own, ptxas = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return own.ru_utime + own.ru_stime + ptxas.ru_utime + ptxas.ru_stime

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    start = cpu_seconds()
    decode_binary(1, 16, {"group_size": 32})
    assert cpu_seconds() - start < 15
