"""What the hot kernels' main loops may cost on sm_90, under every supported Triton, and the
schedules that keep them fast. It needs no GPU: run `pytest bench/test_loop_budgets.py`.
"""

import json
import re
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import fusedops
from bench.peer_code import peer_name, per_mma_tile, per_tensor_instruction
from fusedops.devtools.binary import Binary
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.devtools.workloads import select_workloads
from fusedops.runtime.launch import launch
from fusedops.runtime.trials import forced_verdict

COUNTS = Path(__file__).parent / "peer_counts.json"  # from `python -m bench.peer_code`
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
        "attention_query_grad_tma": 295,
        "attention_key_grad_tma": 385,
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
        "head_input_grad": 77,
        "head_weight_grad": 101,
    },
    "linear_cross_entropy/llama-3-8b/train-in-chunks": {
        "log_softmax": 100,
        "head_input_grad": 77,
        "head_weight_grad_sums": 79,
    },
    "linear_logprobs/llama-3-8b/train-with-every-option": {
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


def compiled(name: str, arch: str = "sm_90", wins_trials: bool = False) -> list[Binary]:
    (workload,) = (each for each in select_workloads(None, None) if each.name == name)
    with compile_for(arch) as binaries, forced_verdict(wins_trials):
        workload.prepare(Inputs("meta"))()
    return list({binary.compiled.hash: binary for binary in binaries}.values())


def hot_binaries(name: str) -> list[tuple[str, Binary]]:
    hot = [(b.name.removesuffix("_kernel"), b) for b in compiled(name) if b.tensor_loops]
    assert {kernel for kernel, _ in hot} == set(BUDGETS[name])
    return hot


@pytest.mark.parametrize("name", BUDGETS)
def test_a_main_loop_keeps_its_budget_and_holds_no_waste(name: str) -> None:
    for kernel, binary in hot_binaries(name):
        loop = binary.main_loop
        assert loop.total() <= BUDGETS[name][kernel], kernel
        # No division, and nothing waits for a load of its own step.
        assert not [op for op in loop if op.startswith(("MUFU.RCP", "I2F", "CALL", "LDG.E.128"))]
        assert binary.compiled.metadata.num_stages >= (2 if kernel.endswith("key_grad_tma") else 3)
        if binary.uses_wgmma:
            # No conversion of layouts through shared memory, and no wait after every wgmma.
            # One-pass backward must store dS there, as an operand of the dQ GEMM.
            if not any(op.startswith("RED") for op in loop):
                assert not [op for op in loop if op.startswith("STS")], kernel
            wgmmas = sum(count for op, count in loop.items() if "GMMA" in op)
            assert 2 * loop["WARPGROUP.DEPBAR.LE"] <= wgmmas, kernel


# The LM head's peers run cuBLAS, whose code is not counted.
@pytest.mark.parametrize(
    "name", [name for name in BUDGETS if "train" in name and "linear_" not in name]
)
def test_a_gemm_takes_fewer_instructions_than_the_peers(name: str) -> None:
    peers = {row["kernel"]: row for row in json.loads(COUNTS.read_bytes())["rows"]}
    for _, binary in hot_binaries(name):
        peer = peers[peer_name(binary)]
        assert per_mma_tile(binary.main_loop) <= peer["per_mma_tile"]
        if binary.name.startswith(("attention", "activation_grad")):
            assert per_tensor_instruction(binary.main_loop) <= peer["per_instruction"]


@triton.jit
def plain_int8_kernel(x: tl.tensor, w: tl.tensor, y: tl.tensor, size: tl.tensor) -> None:
    rows = tl.arange(0, 128)
    offsets = rows[:, None] * size + rows[None, :]
    sums = tl.zeros((128, 128), tl.int32)
    for start in range(0, size, 128):
        left, right = tl.load(w + offsets + start), tl.load(x + offsets + start)
        sums = tl.dot(left, tl.trans(right), sums, out_dtype=tl.int32)
    tl.store(y + rows[:, None] * 128 + rows[None, :], sums)


def test_the_integer_scale_loop_is_short_and_has_no_floats() -> None:
    make = Inputs("meta")
    with compile_for("sm_90") as binaries, forced_verdict(False):
        fusedops.w4a4_linear(
            make.normal(128, 4096), fusedops.quantize_weight(make.weight(4096, 4096))
        )
        x = make.normal(1, dtype=torch.int8)
        launch(plain_int8_kernel, (1,), x, x, x.int(), 4096, num_warps=8, num_stages=3)
    _, ours, plain = (binary.main_loop for binary in binaries)
    banned = ("F", "H", "I2F", "MUFU", "STS", "STL")
    assert not [op for op in ours if op.startswith(banned) and not op.startswith("FENCE")]
    # Our loop covers 256 features, twice the plain one's.
    assert ours.total() / 2 <= 1.75 * plain.total()


def test_the_experts_loads_run_ahead_of_the_epilogue_into_the_next_tile() -> None:
    gemms = [b for b in compiled("fused_moe/qwen3-30b-a3b/8192-tokens-forward") if b.uses_wgmma]
    assert gemms
    for binary in gemms:
        _, loop = binary.compiled.asm["ttgir"].split("scf.for")
        assert loop.index("tma_copy_global_to_local") < loop.index("tma_copy_local_to_global")


@pytest.mark.parametrize("arch", ["sm_86", "sm_89", "sm_120", "sm_100"])
def test_the_large_4_bit_gemm_is_double_buffered_on_other_cards(arch: str) -> None:
    binary = compiled("w4a4_linear/llama-3-8b/4096-tokens", arch)[-1]
    buffers = re.findall(
        r"local_alloc : \(\) -> !ttg.memdesc<(\d)x\d+x\d+xi8", binary.compiled.asm["ttgir"]
    )
    assert min(map(int, buffers)) >= 2
    assert arch != "sm_100" or binary.count(("UTMALDG",))


@pytest.mark.parametrize(
    "name", ["packed_attention/llama-3-8b/train", "paged_attention/llama-3-8b/planned-prefill"]
)
def test_the_hopper_kernels_loops_stay_close_to_flash_attention_3s(name: str) -> None:
    (binary,) = (each for each in compiled(name, wins_trials=True) if "hopper" in each.name)
    lengths = [loop.total() for loop in binary.tensor_loops]
    # FlashAttention-3's own binary takes 470 instructions without a mask, and 619 with one.
    assert min(lengths) <= 1.1 * 470
    assert max(lengths) <= 1.1 * 619
