"""What attention's kernels compile to, beyond the rules that test_machine_code.py holds all to."""

import dataclasses
import os
import re
import statistics

import pytest
import torch

import fusedops
from fusedops.attention.call import MlaCall
from fusedops.attention.tiling import suits_hopper_mla
from fusedops.devtools.inputs import Inputs, MlaBatch
from fusedops.devtools.offline import compile_for
from fusedops.devtools.shapes import LLAMA_3_8B
from fusedops.devtools.workloads import workloads
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.trials import forced_verdict
from fusedops.runtime.tuning import Lookup, forced
from tests.support import slow_after

SLOW = pytest.mark.slow


def prefill(arch, head_dim, page_size, is_hopper=False, planned=False, **options):
    """The binary for one causal sequence, which is packed if `page_size` is None."""
    make, model = Inputs("meta"), dataclasses.replace(LLAMA_3_8B, head_dim=head_dim)
    with compile_for(arch) as binaries, forced_verdict(is_hopper):
        if page_size is None:
            q, k, v = (make.normal(4096, heads, head_dim) for heads in (32, 8, 8))
            fusedops.packed_attention(q, k, v, make.boundaries([4096]), causal=True, **options)
        else:
            batch = make.paged_batch(model, [4096], [4096], page_size)
            plan = make.plan(batch) if planned else None
            fusedops.paged_attention(*batch, causal=True, plan=plan, **options)
    assert binaries[0].hazards == []
    return binaries[0]


def exponentials_under_a_wgmma(assembly):
    """For each wait that leaves one wgmma in flight: the exponentials before the next wait."""
    stretches = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", assembly, re.DOTALL)
    return [stretch.count("MUFU.EX2") for stretch in stretches]


@pytest.mark.parametrize(
    ("head_dim", "page_size", "options"),
    slow_after(
        2,
        (128, None, {}),
        (128, 16, {"planned": True}),
        *((64, None, {}), (256, None, {}), (128, None, {"window": (999, 0)}), (96, 48, {})),
        *((64, 16, {"window": (128, 0)}), (128, 128, {}), (256, 16, {"planned": True})),
    ),
)
def test_the_hopper_kernel_runs_softmax_under_a_wgmma_with_no_fence(head_dim, page_size, options):
    binary = prefill("sm_90", head_dim, page_size, is_hopper=True, **options)
    assert binary.name == "attention_hopper_kernel"
    # It would hang with fewer registers to share out, or if Triton took one of our barriers.
    assert binary.registers == 168
    assert max(map(int, re.findall(r"bar(?:rier)?\.sync\s+(\d+)", binary.compiled.asm["ptx"]))) < 6
    assert binary.count(("UTMALDG",))
    # Two consumers, each with two loops or three.
    assert len(binary.tensor_loops) == (6 if "window" in options else 4)
    for loop in binary.tensor_loops:
        assert not [op for op in loop if op.startswith(("LDL", "STL", "MEMBAR", "FENCE"))]
        assert loop["BAR.SYNC.DEFER_BLOCKING"] <= 2
        assert loop["WARPGROUP.DEPBAR.LE"] == 2  # more would mean serialized wgmmas
    exponentials = binary.main_loop["MUFU.EX2"]
    assert statistics.median(exponentials_under_a_wgmma(binary.assembly)) > 0.8 * exponentials


@pytest.mark.parametrize(
    ("head_dim", "page_size", "keys", "uses_tma"),
    slow_after(
        1,
        (128, None, 128, True),
        (128, 128, 128, True),
        (128, 16, 64, False),
        (192, None, 64, True),
        (256, None, 64, True),
        (256, 16, 64, False),
    ),
)
def test_hoppers_default_tiles_pad_no_head(head_dim, page_size, keys, uses_tma):
    binary = prefill("sm_90", head_dim, page_size)
    assert (binary.spill_bytes, bool(binary.count(("UTMALDG",)))) == (0, uses_tma)
    assert binary.main_loop.mma_tiles * 128 * 16 == 2 * keys * head_dim


def backward(head_dim, is_hopper, dtype=torch.bfloat16, **options):
    make = Inputs("meta", dtype)
    leaves = [make.normal(8192, heads, head_dim).requires_grad_() for heads in (32, 8, 8)]
    with compile_for("sm_90") as binaries, forced_verdict(is_hopper):
        out = fusedops.packed_attention(*leaves, make.boundaries([8192]), causal=True, **options)
        out.backward(out.detach())
    return {binary.name: binary for binary in binaries}


@SLOW
@pytest.mark.parametrize("head_dim", [192, 256])
def test_one_pass_backward_of_wide_heads_does_not_spill(head_dim):
    assert backward(head_dim, is_hopper=False)["attention_key_grad_kernel"].spill_bytes == 0


@pytest.mark.parametrize(
    ("head_dim", "dtype", "window"),
    slow_after(
        1,
        (128, torch.bfloat16, None),
        (128, torch.float16, (999, 0)),
        (64, torch.bfloat16, (128, 0)),
        (256, torch.bfloat16, None),
    ),
)
def test_hoppers_backward_neither_spills_nor_serializes_in_its_loops(head_dim, dtype, window):
    binary = backward(head_dim, True, dtype, window=window)["attention_backward_hopper_kernel"]
    assert (binary.hazards, len(binary.tensor_loops), binary.registers) == ([], 3, 168)
    for loop in binary.tensor_loops:
        assert not [op for op in loop if op.startswith(("LDL", "STL"))]
        assert loop["WARPGROUP.DEPBAR.LE"] <= 4


@SLOW
@pytest.mark.parametrize(
    ("head_dim", "options"),
    [(64, {"window": (128, 0)}), (128, {"window": (999, 0)}), (128, {"softcap": 50.0}), (256, {})],
    ids=str,
)
def test_deterministic_backward_neither_spills_nor_serializes_in_its_loops(head_dim, options):
    binaries = backward(head_dim, False, batch_invariant=True, **options)
    for binary in (binaries[f"attention_{side}_grad_tma_kernel"] for side in ("key", "query")):
        assert (binary.hazards, binary.uses_wgmma) == ([], True)
        for loop in binary.tensor_loops:
            assert not [op for op in loop if op.startswith(("LDL", "STL"))]
            assert loop["WARPGROUP.DEPBAR.LE"] <= 2


@pytest.mark.slow
def test_the_e4m3_decode_loop_is_at_most_1_3_times_the_bf16_one():
    q, *caches, table, starts, lengths = Inputs("meta").paged_batch(
        LLAMA_3_8B, [1] * 128, [2048] * 128, 16
    )
    with compile_for("sm_90") as binaries:
        for dtype in (torch.bfloat16, torch.float8_e4m3fn):
            k_cache, v_cache = (cache.to(dtype) for cache in caches)
            fusedops.paged_attention(q, k_cache, v_cache, table, starts, lengths, causal=True)
    bf16, e4m3 = (binary.main_loop for binary in binaries)
    assert e4m3.mma_tiles == bf16.mma_tiles
    assert e4m3.total() <= 1.3 * bf16.total()


@SLOW
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_mla_fits_and_does_not_spill(arch):
    with compile_for(arch) as binaries:
        for workload in workloads(LLAMA_3_8B):
            if workload.op == "mla_attention":
                workload.prepare(Inputs("meta"))()
    assert len(binaries) >= 4
    assert [binary.name for binary in binaries if binary.spill_bytes] == []


def mla_decode(heads, page_size, is_planned, dtype=torch.bfloat16):
    make, model = Inputs("meta", dtype), LLAMA_3_8B.with_latent_heads(heads)
    batch = make.paged_batch(model, [1] * 128, [4096] * 128, page_size)
    plan = make.plan(batch) if is_planned else None
    with compile_for("sm_90") as binaries, forced_verdict(True):
        fusedops.mla_attention(*MlaBatch.of(batch, (512, 64)), scale=0.1, causal=True, plan=plan)
    return binaries[0]


@pytest.mark.parametrize(
    ("heads", "page_size", "is_planned"), slow_after(1, (128, 64, False), (128, 16, True))
)
def test_hoppers_mla_hides_its_softmax_and_repeats_no_product(heads, page_size, is_planned):
    binary = mla_decode(heads, page_size, is_planned)
    assert (binary.name, binary.hazards, binary.spill_bytes) == ("mla_hopper_kernel", [], 0)
    assert binary.registers == 168
    assert max(map(int, re.findall(r"bar(?:rier)?\.sync\s+(\d+)", binary.compiled.asm["ptx"]))) < 6
    assert len(binary.tensor_loops) == 2
    for loop in binary.tensor_loops:
        # One block's scores, and half the output for two blocks.
        assert loop.mma_tiles * 128 * 16 == 64 * 576 + 2 * 64 * 256
        assert loop["WARPGROUP.DEPBAR.LE"] == 3  # more would mean serialized wgmmas
        assert loop["BAR.SYNC.DEFER_BLOCKING"] <= 3
        assert loop.total() <= 795
    assert exponentials_under_a_wgmma(binary.assembly) == [binary.main_loop["MUFU.EX2"]] * 2


@SLOW
def test_hoppers_mla_compiles_in_15_seconds(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    before = sum(os.times()[:4])  # with ptxas's
    binary = mla_decode(64, 16, True, torch.float16)
    assert sum(os.times()[:4]) - before < 15
    assert list(tmp_path.rglob("mla_hopper_kernel.cubin"))
    assert (binary.hazards, binary.spill_bytes) == ([], 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: {"q_latent": m.q_latent[:, :96], "q_rope": m.q_rope[:, :96]},
        lambda m: {"q_rope": m.q_rope[..., :32], "rope_cache": m.rope_cache[..., :32]},
        lambda m: {"latent_cache": m.latent_cache[:, :8], "rope_cache": m.rope_cache[:, :8]},
        lambda m: {"latent_cache": m.latent_cache.to(torch.float8_e4m3fn)},
        lambda m: {"q_latent": m.q_latent.float(), "latent_cache": m.latent_cache.float()},
        lambda m: {"q_rope": m.q_latent[..., 1:65]},
        lambda m: {"q_rope": m.q_rope[:, :1].expand(-1, 128, -1)},
        lambda m: {"scale": -0.1},
    ],
    ids=["96-heads", "R-32", "pages-of-8", "fp8", "fp32", "misaligned", "broadcast", "scale"],
)
def test_hoppers_mla_leaves_other_calls_to_the_portable_kernel(change):
    batch = Inputs("cpu").paged_batch(LLAMA_3_8B.with_latent_heads(128), [1], [20], 16)
    tensors = MlaBatch.of(batch, (512, 64))
    mla = MlaCall(*tensors[:4], None, *tensors[4:], 0.1, True)
    assert suits_hopper_mla(KNOWN_DEVICES["sm_90"], mla)
    assert not suits_hopper_mla(KNOWN_DEVICES["sm_100"], mla)
    assert not suits_hopper_mla(KNOWN_DEVICES["sm_90"], mla._replace(**change(mla)))


@SLOW
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
def test_prefill_on_other_cards_is_double_buffered_and_does_not_spill(arch, page_size):
    binary = prefill(arch, 128, page_size)
    assert binary.spill_bytes == 0
    assert binary.shared_bytes >= (128 + 2 * 2 * 64) * 128 * 2  # Q, and two tiles of K and of V
    assert not binary.count(("UTMALDG",))


@pytest.mark.parametrize("head_dim", [64, 128])
def test_on_sm_100_which_the_simulator_cant_run_tma_is_the_tuners_first_candidate(head_dim):
    lookup = Lookup("attention", (128, head_dim, head_dim, 2, KNOWN_DEVICES["sm_100"]))
    rule, first, *_ = lookup.candidates()
    assert (rule.tma, first.tma) == (False, True)


@SLOW
def test_sm_100s_tma_candidate_does_not_spill():
    lookup = Lookup("attention", (128, 128, 128, 2, KNOWN_DEVICES["sm_100"]))
    with forced(lookup, lookup.candidates()[1]):
        binary = prefill("sm_100", 128, None)
    assert binary.count(("UTMALDG",))
    assert binary.spill_bytes == 0
