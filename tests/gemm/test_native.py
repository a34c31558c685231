"""The 4-bit tensor cores: their machine code, and their results beside the fallback kernels'."""

import warnings

import pytest
import torch

import fusedops
from fusedops import quantize_activation, quantize_weight, quantized_linear
from fusedops.gemm.float_configs import PORTABLE
from fusedops.gemm.formats.base import FP4_MMA
from fusedops.gemm.formats.tensors import unwrap_input, unwrap_weight
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.tuning import forced, lookups_of
from tests.gemm.weights import random_weight
from tests.support import DEVICE, assert_accurate, needs_triton, randn

pytestmark = needs_triton
CAPABILITY = torch.cuda.get_device_capability() if DEVICE == "cuda" else None
APEX4 = {"uniform": {"scales": "float", "group_size": 128}, "mixed": {"group_size": None}}
slow = pytest.mark.slow


def compiled(arch, tokens, act_bits=None, **options):
    from fusedops.devtools.offline import compile_for

    w = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    with compile_for(arch) as binaries:
        quantized_linear(w[:tokens], quantize_weight(w, **options), act_bits=act_bits)
    assert not any(binary.spill_bytes for binary in binaries)
    return binaries[-1]


def tensor_opcodes(binary):
    return {opcode for opcode in binary.instructions if "MMA" in opcode}


@pytest.mark.parametrize("recipe", ["uniform", pytest.param("mixed", marks=slow)])
@pytest.mark.parametrize(
    "arch", ["sm_86", *(pytest.param(a, marks=slow) for a in ("sm_80", "sm_89"))]
)
def test_apex4_compiles_to_s4_with_its_loads_pipelined(arch, recipe):
    binary = compiled(arch, 4096, **APEX4[recipe])
    assert tensor_opcodes(binary) == {"IMMA.16864.S4.S4.SAT"}
    assert not [op for op in binary.main_loop if op.startswith(("LDG.", "STS"))]


@slow
def test_8_bit_activations_stay_on_int8():
    assert "S4" not in str(tensor_opcodes(compiled("sm_86", 4096, 8, group_size=None)))


@pytest.mark.parametrize(
    ("arch", "tokens", "opcode"),
    [
        ("sm_120", 4096, "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"),
        pytest.param("sm_120", 1, "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X", marks=slow),
        pytest.param("sm_100", 4096, "UTCOMMA.4X", marks=slow),
        pytest.param("sm_100", 1, "UTCOMMA.4X", marks=slow),
    ],
)
def test_nvfp4_compiles_to_the_block_scaled_instruction(arch, tokens, opcode):
    binary = compiled(arch, tokens, format="nvfp4")
    assert tensor_opcodes(binary) == {opcode}
    assert not [op for op in binary.main_loop if op.startswith("LDG.E.128")]


@slow
def test_a_rewrite_that_matches_nothing_is_an_error(monkeypatch):
    monkeypatch.setattr("fusedops.gemm.kernels.sm80_s4_gemm._S8_TO_S4", ("m16n8k33", ""))
    with pytest.raises(RuntimeError, match="PTX has no m16n8k33 to rewrite"):
        compiled("sm_86", 4096, **APEX4["mixed"])


@slow
@pytest.mark.parametrize("group_size", [128, None])
def test_fp8_sums_leave_the_tensor_cores_every_128_features(group_size):
    loop = compiled("sm_90", 4096, format="fp8", group_size=group_size).main_loop
    # Four instructions of K = 32 are followed by an fp32 add of a thread's 64 accumulators.
    assert loop["FADD"] + loop["FFMA"] >= 16 * loop["QGMMA.64x128x32.F32.E4M3.E4M3"] > 0


@pytest.mark.gpu
@pytest.mark.skipif(CAPABILITY not in [(8, 0), (8, 6), (8, 9)], reason="needs int4 tensor cores")
@pytest.mark.parametrize("recipe", APEX4)
def test_s4_equals_the_int8_kernel_to_the_bit(kernels, recipe):
    weight = quantize_weight(randn(200, 712), **APEX4[recipe])
    x, bias = randn(150, 712) * randn(712).exp(), randn(200)
    lookups = lookups_of(lambda: quantized_linear(x, weight, bias))
    (lookup,) = (each for each in lookups if each.kernel == "w4a4_s4_gemm")
    results = {}
    for config in lookup.candidates():
        with forced(lookup, config):
            results[config] = quantized_linear(x, weight, bias)
    assert [config.s4 for config in results] == [True, True, False]
    assert all(torch.equal(y, results[config]) for y in results.values())
    exact = quantize_activation(x, weight).dequantize() @ weight.dequantize().T + bias
    torch.testing.assert_close(results[config], exact, rtol=1e-4, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(CAPABILITY not in [(10, 0), (12, 0)], reason="needs FP4 tensor cores")
@pytest.mark.parametrize(("tokens", "k"), [(3, 1024), (40, 328), (150, 512)])
def test_nvfp4_equals_its_fallback_kernel(kernels, tokens, k):
    from fusedops.gemm.kernels.float_gemm import float_gemm

    def both(weight):
        packed, _ = unwrap_input(quantize_activation(x, weight))
        arguments = packed, unwrap_weight(weight), None, torch.float32, None
        return [float_gemm(*arguments, loop) for loop in (FP4_MMA, PORTABLE)]

    x, (weight, exact) = randn(tokens, k), random_weight("nvfp4", 200, k)
    assert_accurate(*both(weight), quantize_activation(x, weight).dequantize().double() @ exact.T)
    # With scales this close, every partial sum is exact, so the order of the sums can't show.
    x = x.clamp(-1, 1)
    assert torch.equal(*both(quantize_weight(randn(200, k).clamp(-1, 1), format="nvfp4")))


@pytest.mark.gpu
@pytest.mark.parametrize("error", [0.0, 0.01])
def test_sm_100s_kernel_runs_only_if_it_agrees_on_noise(kernels, monkeypatch, error):
    """The portable loop stands in for the native one, and `error` spoils it."""
    from fusedops.gemm.kernels import sm100_fp4_gemm
    from fusedops.runtime.registry import OPS

    trial, runs = sm100_fp4_gemm.TRIAL, []

    def native(*arguments):
        runs.append(arguments)
        return trial.fallback(*arguments) * (1 + error)

    monkeypatch.setattr(trial, "kernel", native)
    monkeypatch.setattr("fusedops.runtime.trials._milliseconds", lambda *_: [1.0, 2.0])
    monkeypatch.setattr(sm100_fp4_gemm, "device_facts", lambda _: KNOWN_DEVICES["sm_100"])
    launcher = sm100_fp4_gemm.fp4_gemm
    monkeypatch.setitem(vars(OPS["_float_gemm"]), "launcher_for", lambda *_: launcher)
    x, bias, (weight, _) = randn(2, 128), randn(8), random_weight("nvfp4", 8, 128)
    with warnings.catch_warnings(record=True, action="always") as caught:
        quantized_linear(0 * x, weight, bias)  # a warm-up on zeros would hide the error
    assert ["disagrees" in str(each.message) for each in caught] == [True] * bool(error)
    runs.clear()
    result = quantized_linear(x, weight, bias)
    assert len(runs) == (error == 0)
    with fusedops.backend("reference"):
        torch.testing.assert_close(result, quantized_linear(x, weight, bias))
