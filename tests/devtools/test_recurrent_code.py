"""What linear attention's kernels compile to. `compiled` checks every binary for hazards."""

import dataclasses
from functools import partial

import pytest
import torch

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.devtools.shapes import LLAMA_3_8B
from fusedops.devtools.workloads import with_backward, workloads
from tests.devtools.support import checked, compiled


def delta_rule_at(head_dim, case="train"):
    model = dataclasses.replace(LLAMA_3_8B, head_dim=head_dim)
    (workload,) = (w for w in workloads(model) if (w.op, w.case) == ("gated_delta_rule", case))
    return workload


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
@pytest.mark.parametrize("case", ["train", "train-decay-per-channel"])
@pytest.mark.parametrize(
    ("head_dim", "dtype"),
    [
        *((size, torch.bfloat16) for size in (16, 40, 64, 192, 256)),
        *((256, dtype) for dtype in (torch.float16, torch.float32)),
    ],
)
def test_every_head_size_fits_the_card_with_no_hazard(head_dim, dtype, case, arch):
    binaries = compiled(delta_rule_at(head_dim, case), arch, dtype)
    assert max(binary.shared_bytes for binary in binaries) <= binaries[0].facts.shared_bytes


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
@pytest.mark.parametrize("by_channel", [False, True])
def test_the_widest_heads_fit_with_states_too(by_channel, arch):
    """Compiling fails by itself if a kernel needs more shared memory than the card has."""
    make = Inputs("meta")
    options = {"cu_seqlens": make.boundaries([128]), "normalize_qk": True}
    options["initial_state"] = torch.empty(1, 2, 256, 256, device="meta")
    with compile_for(arch) as binaries:
        inputs = make.delta_tokens(128, 1, 2, 256, by_channel)
        with_backward(partial(fusedops.gated_delta_rule, **options), *inputs)()
    checked(binaries)


@pytest.mark.slow
def test_fp16_fits_a_b200s_tensor_memory():
    binaries = compiled(delta_rule_at(256), "sm_100", torch.float16)
    assert max(binary.compiled.metadata.tmem_size for binary in binaries) <= 512


def test_lengths_and_batches_compile_nothing_new():
    make = Inputs("meta")
    with compile_for("sm_90") as binaries:
        for lengths in ([8192], [1], [16] * 16, [3, 0, 700]):
            options = {"cu_seqlens": make.boundaries(lengths), "normalize_qk": True}
            inputs = make.delta_tokens(sum(lengths), 16, 32, 128)
            with_backward(partial(fusedops.gated_delta_rule, **options), *inputs)()
    # Two launches forward and four backward, of which the first is the same kernel.
    assert (len(binaries), len(checked(binaries))) == (4 * 6, 5)
