"""What attention's kernels compile to, beyond the rules that test_machine_code.py holds all to."""

import dataclasses
import re

import pytest
import torch

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.devtools.shapes import LLAMA_3_8B
from fusedops.devtools.workloads import workloads
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.tuning import Lookup, forced

SLOW = pytest.mark.slow


def prefill(arch, head_dim, page_size, **options):
    """The binary for one causal sequence, which is packed if `page_size` is None."""
    make, model = Inputs("meta"), dataclasses.replace(LLAMA_3_8B, head_dim=head_dim)
    with compile_for(arch) as binaries:
        if page_size is None:
            q, k, v = (make.normal(4096, heads, head_dim) for heads in (32, 8, 8))
            fusedops.packed_attention(q, k, v, make.boundaries([4096]), causal=True, **options)
        else:
            batch = make.paged_batch(model, [4096], [4096], page_size)
            fusedops.paged_attention(*batch, causal=True, **options)
    (binary,) = binaries
    return binary


def exponentials_under_a_wgmma(assembly):
    """For each wait that leaves one wgmma in flight: the exponentials before the next wait."""
    stretches = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", assembly, re.DOTALL)
    return [stretch.count("MUFU.EX2") for stretch in stretches]


@pytest.mark.parametrize(
    ("head_dim", "page_size", "window"),
    [
        (128, None, None),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [
                *((64, None, None), (256, None, None), (128, None, (999, 0))),
                *((64, 16, (128, 0)), (128, 16, None), (128, 128, None), (256, 16, None)),
            ]
        ),
    ],
)
def test_the_gluon_kernel_runs_softmax_while_a_wgmma_is_in_flight(head_dim, page_size, window):
    lookup = Lookup("attention", (128, head_dim, head_dim, 2, KNOWN_DEVICES["sm_90"]))
    config = next(each for each in lookup.candidates() if each.warp_specialize)
    with forced(lookup, config):
        binary = prefill("sm_90", head_dim, page_size, window=window)
    assert binary.name == "attention_hopper_kernel"
    # At 256, a few scalars that each Q tile reads once are kept in memory.
    assert binary.spill_bytes <= (32 if head_dim == 256 else 0)
    assert not [op for loop in binary.tensor_loops for op in loop if op.startswith(("LDL", "STL"))]
    assert binary.count(("USETMAXREG",))
    assert bool(binary.count(("UTMALDG",))) == (page_size != 16)
    # Two consumers, each with two loops or three, and a thread has half a row's scores.
    counts = exponentials_under_a_wgmma(binary.assembly)
    assert len(counts) == (6 if window else 4)
    assert min(counts) >= config.block_n // 2


@pytest.mark.parametrize(
    ("head_dim", "page_size", "keys", "uses_tma"),
    [
        (128, None, 128, True),
        (128, 128, 128, True),
        (128, 16, 64, False),
        (192, None, 64, True),
        (256, None, 64, True),
        (256, 16, 64, False),
    ],
)
def test_hoppers_default_tiles_pad_no_head(head_dim, page_size, keys, uses_tma):
    binary = prefill("sm_90", head_dim, page_size)
    assert (binary.spill_bytes, bool(binary.count(("UTMALDG",)))) == (0, uses_tma)
    assert binary.main_loop.mma_tiles * 128 * 16 == 2 * keys * head_dim


@SLOW
@pytest.mark.parametrize("head_dim", [192, 256])
def test_one_pass_backward_of_wide_heads_does_not_spill(head_dim):
    make = Inputs("meta")
    leaves = [make.normal(4096, heads, head_dim).requires_grad_() for heads in (32, 8, 8)]
    with compile_for("sm_90") as binaries:
        out = fusedops.packed_attention(*leaves, make.boundaries([4096]), causal=True)
        out.backward(out.detach())
    assert (binaries[-1].name, binaries[-1].spill_bytes) == ("attention_key_grad_kernel", 0)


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
