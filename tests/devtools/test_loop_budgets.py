"""What the hot kernels' main loops may cost on sm_90, under every supported Triton."""

import json
from pathlib import Path

import pytest
import triton

from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.devtools.workloads import select_workloads

COUNTS = Path(__file__).parents[2] / "bench/results/counts.json"
# Instructions a thread, about 3% above the most that Triton 3.6 to 3.8 give.
BUDGETS = {
    # Forward takes 128 keys in a step, and backward five GEMMs.
    "packed_attention/llama-3-8b/train": {
        "attention": 490,
        # Triton 3.6 takes four times the copies to load the log-sum-exp and delta.
        "attention_key_grad": 433 if triton.__version__.startswith("3.6.") else 396,
    },
    "packed_attention/llama-3-8b/train-deterministic": {
        "attention": 376,
        "attention_query_grad": 216,
        "attention_key_grad": 315,
    },
    "paged_attention/llama-3-8b/prefill": {"attention": 400},
    "paged_attention/llama-3-8b/planned-prefill": {"attention_planned": 400},
    "paged_attention/llama-3-8b/planned-decode": {"attention_planned": 338},
    "fused_moe/qwen3-30b-a3b/1-tokens-forward": {"gate_up_decode": 101, "down_decode": 101},
    "fused_moe/qwen3-30b-a3b/8192-tokens-train": {
        # Persistent, so each step also counts its tile's steps and issues its TMA loads.
        "gate_up": 120,
        "grouped_gemm": 117,
        "activation_grad": 81,
        "weight_grad": 150,
    },
    "linear_cross_entropy/llama-3-8b/train": {
        "log_softmax": 100,
        "logits_grad": 106,
        "head_input_grad": 77,
        "head_weight_grad": 101,
    },
    "w4a4_linear/llama-3-8b/1-tokens": {"w4a4_gemm": 255},
    "w4a4_linear/llama-3-8b/4096-tokens": {"w4a4_gemm": 306},
    "quantized_linear/llama-3-8b/1-tokens-uint4": {"float_gemm": 447},
    "quantized_linear/llama-3-8b/4096-tokens-fp8": {"float_gemm": 272},
}


def hot_binaries(name):
    (workload,) = (each for each in select_workloads(None, None) if each.name == name)
    with compile_for("sm_90") as binaries:
        workload.prepare(Inputs("meta"))()
    distinct = {binary.compiled.hash: binary for binary in binaries}.values()
    hot = [(b.name.removesuffix("_kernel"), b) for b in distinct if b.tensor_loops]
    assert {kernel for kernel, _ in hot} == set(BUDGETS[name])
    return hot


@pytest.mark.parametrize("name", BUDGETS)
def test_a_main_loop_keeps_its_budget_and_holds_no_waste(name):
    for kernel, binary in hot_binaries(name):
        loop = binary.main_loop
        assert loop.total() <= BUDGETS[name][kernel], kernel
        # No division, and nothing waits for a load of its own step.
        assert not [op for op in loop if op.startswith(("MUFU.RCP", "I2F", "CALL", "LDG.E.128"))]
        assert binary.compiled.metadata.num_stages >= 3
        if binary.uses_wgmma:
            # No conversion of layouts through shared memory, and no wait after every wgmma.
            # One-pass backward must store dS there, as an operand of the dQ GEMM.
            if not any(op.startswith("RED") for op in loop):
                assert not [op for op in loop if op.startswith("STS")], kernel
            wgmmas = sum(count for op, count in loop.items() if "GMMA" in op)
            assert 2 * loop["WARPGROUP.DEPBAR.LE"] <= wgmmas, kernel


# The LM head's peers run cuBLAS, whose code is not counted.
@pytest.mark.parametrize(
    "name", [name for name in BUDGETS if "train" in name and "entropy" not in name]
)
def test_a_gemm_takes_fewer_instructions_than_the_peers(name):
    peers = {row["kernel"]: row for row in json.loads(COUNTS.read_bytes())["peers"]["rows"]}
    for _, binary in hot_binaries(name):
        assert binary.main_loop.per_mma_tile <= peers[binary.name]["per_mma_tile"]
        if binary.name.startswith(("attention", "activation_grad")):
            assert binary.main_loop.per_tensor_instruction <= peers[binary.name]["per_instruction"]
