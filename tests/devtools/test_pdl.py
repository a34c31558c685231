"""What decode's kernels do before their PDL wait, read from their SASS."""

import re

import pytest

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.gemm.ops import gated_linear
from fusedops.runtime.pdl import constant_weights
from fusedops.runtime.trials import forced_verdict
from tests.devtools.support import compiled, workload_named

GLOBAL_ACCESS = re.compile(r"\b(LDG|STG|LDGSTS|ATOMG|REDG?|UTMALDG)\b")


@pytest.mark.parametrize(
    ("name", "prefetching"),
    [
        ("w4a4_linear/llama-3-8b/32-tokens", "w4a4_gemm_kernel"),
        ("gated_linear/llama-3-8b/32-tokens", "gated_linear_kernel"),
        ("sample/llama-3-8b/top-k-and-top-p", None),
        ("paged_attention/llama-3-8b/planned-decode", None),
    ],
)
def test_nothing_but_a_prefetch_of_weights_comes_before_the_wait(name, prefetching):
    for binary in compiled(workload_named(name)):
        before, wait, _ = binary.assembly.partition("ACQBULK")
        assert wait, binary.name
        assert binary.compiled.metadata.launch_pdl
        assert not GLOBAL_ACCESS.search(before), binary.name
        assert ("CCTL.E.PF2" in before) == (binary.name == prefetching)


def early_work(binary):
    """What a kernel does before its wait. None if it has none, and so starts after all is done."""
    before, wait, _ = binary.assembly.partition("ACQBULK")
    assert bool(wait) == binary.compiled.metadata.launch_pdl
    if not wait:
        return None
    assert not re.search(r"\b(STG|ATOMG|REDG?)\b", before), binary.name
    patterns = {"prefetches": r"CCTL\.E\.PF2", "loads": GLOBAL_ACCESS, "triggers": "PREEXIT"}
    return {name for name, pattern in patterns.items() if re.search(pattern, before)}


def chain_of(call, arch="sm_90"):
    with compile_for(arch) as binaries, forced_verdict(True):
        call()
    return [(binary.name.removesuffix("_kernel"), early_work(binary)) for binary in binaries]


def layer(**options):
    make = Inputs("meta")
    return make.normal(1, 1024), fusedops.quantize_weight(make.weight(64, 1024), **options)


def test_a_gemm_that_may_follow_its_weights_writer_only_prefetches_it():
    (x, uint4), (_, int4) = layer(format="uint4"), layer()
    packed, dense = fusedops.quantize_activation(x, int4), x.new_empty(64, 1024)
    for call in (
        lambda: fusedops.quantized_linear(x, uint4),
        lambda: fusedops.quantized_linear(packed, int4),
        lambda: gated_linear(x, dense),
    ):
        assert chain_of(call) == [("decode_gemm", {"prefetches"})]


def test_a_gemm_loads_early_behind_its_own_quantizer_which_waits_before_it_triggers():
    chain = chain_of(lambda: fusedops.quantized_linear(*layer()))
    assert chain == [("quantize_activation", set()), ("decode_gemm", {"loads"})]


def test_kernels_trigger_early_only_behind_the_fence_and_until_the_block_ends():
    x, weight = layer(format="uint4")

    def step():
        fusedops.quantized_linear(fusedops.rms_norm(x, x[0]), weight)

    def steps():
        with pytest.raises(KeyboardInterrupt), constant_weights(x):  # noqa: PT012
            step()
            raise KeyboardInterrupt
        step()

    assert chain_of(steps) == [
        ("fence", None),
        ("rms_norm", {"triggers"}),
        ("decode_gemm", {"triggers", "loads"}),
        ("rms_norm", set()),
        ("decode_gemm", {"prefetches"}),
    ]


def test_experts_load_early_only_behind_a_gate_up_gemm_that_waits_before_it_triggers():
    make = Inputs("meta")
    x, ids = make.normal(1, 64), make.indices([0, 1])[None]
    inputs = x, make.weight(2, 128, 64), make.weight(2, 64, 64), make.normal(1, 2), ids

    def step():
        with constant_weights(x):
            fusedops.fused_moe(*inputs)

    assert chain_of(step)[1:] == [
        ("decode_schedule", {"triggers"}),
        ("experts_gate_up", set()),
        ("experts_down", {"triggers", "loads"}),
    ]


def test_a_card_without_pdl_needs_no_fence():
    def step():
        x, weight = layer(format="uint4")
        with constant_weights(x):
            fusedops.quantized_linear(x, weight)

    assert chain_of(step, "sm_80") == [("decode_gemm", None)]
