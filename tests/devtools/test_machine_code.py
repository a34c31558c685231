"""What every default config compiles to, at real models' shapes: no hazard and no spill, with
tensor cores and wide loads. bench/test_loop_budgets.py counts the instructions.
"""

import dataclasses
import random

import pytest
import torch

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.devtools.shapes import LLAMA_3_8B, LLAMA_3_70B, MIXTRAL_8X7B, QWEN3_30B_A3B
from fusedops.devtools.workloads import select_workloads, with_backward, workloads
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.trials import forced_verdict
from fusedops.runtime.tuning import forced, lookups_of
from tests.devtools.support import bulk_load_share, checked, compiled, workload_named

MAIN = workloads(LLAMA_3_8B) + workloads(QWEN3_30B_A3B)
GEMM_KERNELS = (
    "attention",
    "gate_up",
    "grouped_gemm",
    "down_decode",
    "activation_grad",
    "weight_grad",
    "w4a4_gemm",
    "float_gemm",
    *("log_softmax", "logits", "head_input_grad", "head_weight_grad"),
)
MOSTLY_INDICES = ("count_assignments", "sort_assignments", "merge_planned", "routing_weight_grad")
MOSTLY_INDICES += ("list_key_blocks", "finish_row_tiles")  # which search cu_seqlens
MOSTLY_INDICES += ("assign_rows", "merge_vocab_splits", "coefficients")  # a few values per token
MOSTLY_INDICES += ("dequantize_scaled",)  # one load of codes, beside their rows' scales
MOSTLY_INDICES += ("list_row_tiles", "gather")  # which also gathers a scale for each row
MOSTLY_INDICES += ("decode_schedule",)
MOSTLY_SETTINGS = ("sample_kernel",)  # a thread has 32 bytes of logits, and a row's ten scalars
CLOSE_TO_ANOTHER = ("gpt-oss", "8192-tokens-w4a8", "256-tokens-forward", "512-tokens-forward")
CLOSE_TO_ANOTHER += ("short-chunks", "decode-32-heads", "train-wide-rows", "train-gelu")
CLOSE_TO_ANOTHER += ("decode-128-heads",)  # test_attention_code.py has its like
CLOSE_TO_ANOTHER += (
    "-lora",
    "-mxfp4",
    "-pages-of-128",
    "-per-channel",
    "decode-split",
    "decode-fp8",
)
CLOSE_TO_ANOTHER += ("paged_attention/llama-3-8b/prefill", "paged_attention/llama-3-8b/train")
CLOSE_TO_ANOTHER += ("grouped_gemm/qwen3-30b-a3b/train",)
NARROW_LOADS = ("LDG.E.U16", "LDG.E.S16", "LDG.E.U8", "LDG.E.S8")


def slow_unless(is_quick, workloads):
    params = [pytest.param(w, marks=() if is_quick(w) else pytest.mark.slow) for w in workloads]
    return pytest.mark.parametrize("workload", params, ids=lambda workload: workload.name)


def all_slow(workloads):
    return slow_unless(lambda workload: False, workloads)


def check_spills_stay_out_of(loops, binary, most_bytes=256):
    assert binary.spill_bytes <= most_bytes, binary.name
    assert not [op for loop in loops for op in loop if op.startswith(("LDL", "STL"))], binary.name


def check_linear_attention(binary):
    """Its filters, gates and decode steps read 16-bit values one at a time."""
    if binary.name.endswith(("prepare_kernel", "scan_kernel", "chunk_grad_kernel")):
        assert binary.uses_wgmma, binary.name
        check_spills_stay_out_of(binary.tensor_loops, binary, most_bytes=384)
    else:
        assert binary.spill_bytes == 0, binary.name


def check_for_hopper(workload):
    for binary in compiled(workload):
        if workload.family == "recurrent":
            check_linear_attention(binary)
            continue
        if binary.name == "persistent_gemm_kernel":
            # Its operands come by TMA, and it loads only scales and split-K's sums itself.
            check_spills_stay_out_of(binary.tensor_loops, binary)
            continue
        if binary.name in ("attention_hopper_kernel", "attention_backward_hopper_kernel"):
            # Their producer warps give most of their registers to the consumers.
            check_spills_stay_out_of(binary.tensor_loops, binary)
        elif binary.name in ("gate_up_hopper_kernel", "activation_grad_hopper_kernel"):
            # Their producer has 32 registers, and their epilogues as few beside the accumulator.
            check_spills_stay_out_of(binary.tensor_loops, binary, most_bytes=48)
        else:
            assert binary.spill_bytes == 0, binary.name
        # Attention's tiles for decode are 16 rows tall, and bound by memory.
        if binary.name.startswith(GEMM_KERNELS) and "decode" not in workload.case:
            assert binary.uses_wgmma, binary.name
        # Bulk data is 16-bit or 8-bit: any that lost its alignment would come a value at a time.
        # The 32-bit loads that remain are of indices and scales.
        # A tile's bias is at most one value a thread.
        biases = "gpt-oss" in workload.case or "every-option" in workload.case
        # NVFP4's activations have a tile of one-byte scales, at most two a thread.
        byte_scales = 2 * (workload.case.endswith("nvfp4") and binary.name == "float_gemm_kernel")
        assert binary.count(NARROW_LOADS) <= biases + byte_scales, binary.name
        # Float groups of activations come with a scale for every token, each in a row of its own.
        if (
            not binary.name.startswith(MOSTLY_INDICES + MOSTLY_SETTINGS)
            and "float-scales" not in workload.case
            # The epilogue reads the bias in the accumulator's layout, a pair of columns at a time.
            and not ("every-option" in workload.case and binary.name == "logits_grad_kernel")
        ):
            assert bulk_load_share(binary) >= 0.5, binary.name


def is_representative(workload):
    """Qwen3 is there for its experts, and `linear_logprobs` shares cross-entropy's loops."""
    is_llama = workload.model is LLAMA_3_8B
    if workload.name.endswith(CLOSE_TO_ANOTHER):
        return False
    return workload.family == "moe" or (is_llama and workload.op != "linear_logprobs")


@slow_unless(is_representative, MAIN)
def test_sm_90(workload):
    check_for_hopper(workload)


def attention_at(head_dim):
    model = dataclasses.replace(LLAMA_3_8B, name=f"head-size-{head_dim}", head_dim=head_dim)
    return [w for w in workloads(model) if w.op.startswith("pa") and "-of-128" not in w.case]


@slow_unless(lambda w: w.case == "decode", attention_at(64) + attention_at(256))
def test_sm_90_at_other_head_sizes(workload):
    case = workload.case if workload.model.head_dim == 256 else None
    if case not in ("train", "planned-prefill"):
        check_for_hopper(workload)
        return
    # Accumulators take half the registers here. What spills stays out of the main loop.
    for binary in compiled(workload):
        check_spills_stay_out_of([binary.main_loop] if binary.tensor_loops else [], binary)
        assert binary.uses_wgmma or not binary.tensor_loops, binary.name


@slow_unless(
    lambda w: "1-tokens" in w.case or w.case == "decode",
    select_workloads(["qwen3-30b-a3b"], ["attention", "moe"]),
)
def test_sm_90_in_fp32(workload):
    assert [b.name for b in compiled(workload, dtype=torch.float32) if b.spill_bytes] == []


@all_slow(workloads(LLAMA_3_70B) + workloads(MIXTRAL_8X7B))
def test_sm_90_at_larger_models(workload):
    check_for_hopper(workload)


# The simulator runs the same tiles on the others. sm_86 stands for the least shared memory.
@pytest.mark.parametrize("arch", ["sm_86", "sm_100", "gfx942"])
@all_slow(workloads(QWEN3_30B_A3B))
def test_other_cards(workload, arch):
    assert {binary.facts.arch for binary in compiled(workload, arch)} == {arch}


@all_slow(workloads(QWEN3_30B_A3B))
def test_every_candidate_compiles_for_sm_90_with_no_hazard(workload):
    with compile_for("sm_90") as binaries:
        call = workload.prepare(Inputs("meta"))
        for lookup in lookups_of(call):
            for config in lookup.candidates():
                with forced(lookup, config):
                    call()
    checked(binaries)


def test_large_batches_of_experts_run_persistent_gemms_that_load_and_store_by_tma():
    workload = workload_named("fused_moe/qwen3-30b-a3b/8192-tokens-forward")
    with forced_verdict(False):
        gemms = [binary for binary in compiled(workload) if binary.uses_wgmma]
    assert [binary.programs for binary in gemms] == [KNOWN_DEVICES["sm_90"].num_sms] * 2
    for binary in gemms:
        assert [bool(binary.count((op,))) for op in ("UTMALDG", "UTMASTG", "STG")] == [1, 1, 0]


@pytest.mark.slow
def test_sm_100_has_wide_tiles_for_experts_and_tma_among_its_candidates():
    workload = workload_named("fused_moe/qwen3-30b-a3b/8192-tokens-forward")
    with compile_for("sm_100") as binaries:
        call = workload.prepare(Inputs("meta"))
        for lookup in lookups_of(call):
            rule, first, *_ = lookup.candidates()
            assert (rule.block_n, first.tma, first.persistent) == (256, True, True)
            with forced(lookup, first):
                call()
    assert not any(binary.spill_bytes for binary in binaries)
    with_tma = [b for b in binaries if b.count(("UTMALDG",)) and b.count(("UTCHMMA",))]
    assert [binary.name for binary in with_tma] == ["gate_up_kernel", "grouped_gemm_kernel"]


def norm_spills(arch, hidden, dtype, wide_dtype):
    make = Inputs("meta", dtype)
    residual, weight = (make.normal(*rows, hidden, dtype=wide_dtype) for rows in ([64], []))
    with compile_for(arch) as binaries:
        with_backward(fusedops.add_rms_norm, make.normal(64, hidden), residual, weight)()
    return [binary.name for binary in binaries if binary.spill_bytes]


# The widest rows that each kernel takes, with and without vector loads.
NORM_WIDTHS = [4095, 8191, 8192, 16384, 65535, 65536]


@pytest.mark.parametrize("hidden", NORM_WIDTHS)
def test_norms_spill_at_no_width(hidden):
    assert norm_spills("sm_90", hidden, torch.bfloat16, torch.bfloat16) == []


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("hidden", [100, 8176, 16368, *NORM_WIDTHS])
def test_nor_do_they_on_other_cards_or_with_fp32(arch, hidden):
    for dtype in (torch.bfloat16, torch.float32):
        assert norm_spills(arch, hidden, dtype, torch.float32) == []


def test_e4m3_is_refused_by_name_where_the_card_lacks_it():
    make = Inputs("meta")
    q, k_cache, _, *indices = make.paged_batch(LLAMA_3_8B, [1], [16], 16)
    cache, k = k_cache.to(torch.float8_e4m3fn), make.normal(1, 8, 128)
    with compile_for("sm_80"):
        with pytest.raises(TypeError, match="float8_e4m3fn, which sm_80 can't"):
            fusedops.paged_attention(q, cache, cache, *indices, causal=True)
        with pytest.raises(TypeError, match="float8_e4m3fn, which sm_80 can't"):
            fusedops.append_kv(k, k, cache, cache, make.indices([0]))


@pytest.mark.slow
def test_200_batches_need_a_small_fixed_set_of_binaries():
    model, make, rng = QWEN3_30B_A3B, Inputs("meta"), random.Random(0)
    experts = make.weight(128, 1536, 2048), make.weight(128, 2048, 768)
    weight = fusedops.quantize_weight(make.weight(2048, 4096))
    with compile_for("sm_90") as binaries:
        for _ in range(200):
            longest = rng.choice([1, 8, 300])
            q_lengths = [rng.randint(1, longest) for _ in range(int(2 ** rng.uniform(0, 7)))]
            k_lengths = [length + int(2 ** rng.uniform(0, 13)) - 1 for length in q_lengths]
            batch = make.paged_batch(model, q_lengths, k_lengths, 16)
            x = fusedops.w4a4_linear(
                fusedops.paged_attention(*batch, causal=True).flatten(1), weight
            )
            x, _ = fusedops.add_rms_norm(x, x, make.normal(2048))
            fusedops.fused_moe(x, *experts, *fusedops.route(make.normal(len(x), 128), 8))
    variants = {}
    for binary in binaries:
        # Steps of up to 256 tokens have their own set, with PDL.
        key = binary.name.removesuffix("_kernel"), binary.compiled.metadata.launch_pdl
        variants.setdefault(key, set()).add(binary.compiled.hash)
    most = {"attention": 6, "w4a4_gemm": 5, "gate_up": 4, "grouped_gemm": 4, "sort_assignments": 2}
    most["persistent_gemm"] = 4  # two widths, with and without split-K
    most["route"] = 2  # with PDL and without
    most["decode_gemm"] = 2  # up to 8 tokens, and up to 16
    assert {key: len(v) for key, v in variants.items() if len(v) > most.get(key[0], 1)} == {}


def test_attention_compiles_with_every_option():
    make = Inputs("meta")
    q, per_head = make.normal(64, 8, 64).requires_grad_(), make.normal(8, dtype=torch.float32)
    options = {"window": (9, 0), "softcap": 3.0, "sinks": per_head, "alibi_slopes": per_head}
    with compile_for("sm_90") as binaries:
        out = fusedops.packed_attention(q, q, q, make.boundaries([64]), causal=True, **options)
        out.sum().backward()
    assert len(checked(binaries)) >= 3


def test_a_views_row_stride_compiles_nothing_new():
    make = Inputs("meta")
    w, offsets = make.weight(2, 128, 128).requires_grad_(), make.indices([0, 0])
    with compile_for("sm_90") as binaries:
        for length in (3, 4, 5):
            y = fusedops.grouped_gemm(make.normal(64, length, 128)[:, -1], w, offsets)
            y.backward(y.detach())
    assert len({binary.compiled.hash for binary in binaries}) == len(binaries) // 3


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_86", "sm_89", "sm_120", "sm_100"])
def test_the_large_4_bit_gemm_does_not_spill_on_other_cards(arch):
    assert compiled(workload_named("w4a4_linear/llama-3-8b/4096-tokens"), arch)[-1].spill_bytes == 0
