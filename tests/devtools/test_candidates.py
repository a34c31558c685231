"""The tuner's other schedules, at sizes that reach them and are ragged in every direction."""

import dataclasses
from functools import partial

import pytest
import torch

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import compile_for
from fusedops.devtools.shapes import TINY
from fusedops.devtools.workloads import with_backward
from fusedops.runtime import launch
from fusedops.runtime.agreement import disagreement
from fusedops.runtime.tuning import forced, lookups_of
from tests.devtools.support import checked, workload_named
from tests.support import DEVICE, slow_except

SCHEDULE = ("tma", "head_major", "group_m", "persistent", "widen", "use_pdl", "programs_per_sm")
GROUPED = {"tma", "group_m", "persistent", "programs_per_sm"}


def schedules(call):
    """The candidates that differ from their rule in more than sizes."""
    for lookup in lookups_of(call):
        rule, *others = lookup.candidates()
        if lookup.kernel == "grouped_gemm":
            # All its other tile sizes are without the rule's TMA. One stands for the rest.
            by_schedule = {tuple(map(vars(each).get, SCHEDULE)): each for each in others[::-1]}
            others = by_schedule.values()
        for config in others:
            if changed := [
                name for name in SCHEDULE if vars(config).get(name) != vars(rule).get(name)
            ]:
                yield lookup, config, changed


def packed(make):
    q, k, v = (make.normal(330, heads, 40) for heads in (4, 2, 2))
    attend = partial(fusedops.packed_attention, q, k, v, make.boundaries([27, 0, 300]), causal=True)
    return lambda: (attend(), attend(window=(200, 0)))


def paged(make):
    model = dataclasses.replace(TINY, q_heads=4, kv_heads=2)
    batches = [make.paged_batch(model, [70, 40], [300, 130], size) for size in (256, 16)]
    return lambda: [fusedops.paged_attention(*batch, causal=True) for batch in batches]


def grouped(make):
    x, w, offsets = make.normal(420, 136), make.weight(3, 264, 136), make.indices([150, 150, 400])
    return with_backward(partial(fusedops.grouped_gemm, offsets=offsets), x, w)


def experts(make):
    x, routing = make.normal(150, 72), make.routing(150, TINY)
    layer = partial(
        fusedops.fused_moe, x, make.weight(4, 272, 72), make.weight(4, 72, 136), *routing
    )
    return lambda: (layer(), layer(interleaved=True, down_bias=x[:4]))


def experts_in_decode(make):
    matrices = make.weight(4, 80, 72), make.weight(4, 72, 40)
    return partial(fusedops.fused_moe, make.normal(3, 72), *matrices, *make.routing(3, TINY))


def quantized(scales, make):
    x, w = make.normal(1030, 320), make.weight(72, 320)
    weight = fusedops.quantize_weight(w, scales=scales)
    with fusedops.backend("reference"):
        inputs = [fusedops.quantize_activation(x, weight, bits=bits) for bits in (4, 8)]
    return lambda: [fusedops.w4a4_linear(each, weight, x[0, :72]) for each in inputs]


def decode(make):
    x, weight = make.normal(2, 512), fusedops.quantize_weight(make.weight(64, 512))
    return lambda: fusedops.swiglu(
        fusedops.w4a4_linear(fusedops.rms_norm(x, x[0]), weight, act_bits=8)
    )


@pytest.mark.parametrize(
    ("prepare", "expected"),
    [
        (packed, {"tma", "head_major"}),
        pytest.param(paged, {"tma", "head_major"}, marks=pytest.mark.slow),
        pytest.param(grouped, GROUPED, marks=pytest.mark.slow),
        pytest.param(experts, GROUPED, marks=pytest.mark.slow),
        (experts_in_decode, {"tma", "use_pdl"}),
        (partial(quantized, "integer"), {"group_m"}),
        pytest.param(
            partial(quantized, "float"), {"tma", "group_m", "widen"}, marks=pytest.mark.slow
        ),
        (decode, {"use_pdl"}),
    ],
    ids=[
        "packed",
        "paged",
        "grouped",
        "experts",
        "experts-in-decode",
        "integer-scales",
        "float-scales",
        "decode",
    ],
)
def test_each_schedule_gives_the_rules_result(kernels, monkeypatch, prepare, expected):
    # So few SMs that a persistent program takes several tiles, and keys aren't split.
    monkeypatch.setattr(launch, "INTERPRETER", launch.INTERPRETER._replace(num_sms=3))
    monkeypatch.setattr(
        "fusedops.moe.kernels.operands.device_facts",
        lambda tensor: launch.device_facts(tensor)._replace(num_sms=3),
    )
    call, seen = prepare(Inputs(DEVICE)), set()
    usual = call()
    with fusedops.backend("reference"):
        assert disagreement(usual, call()) is None
    for lookup, config, changed in schedules(call):
        seen.update(changed)
        with forced(lookup, config):
            assert disagreement(call(), usual, tolerance=2**-6) is None, config
    if DEVICE == "cpu" or torch.cuda.get_device_capability() == (9, 0):
        assert seen == expected


# test_machine_code.py compiles the rules' configs for these too, and Triton's cache keeps them.
COMPILED = (
    "paged_attention/llama-3-8b/planned-decode",
    "w4a4_linear/llama-3-8b/1-tokens",
    "w4a4_linear/llama-3-8b/4096-tokens",
    "w4a4_linear/llama-3-8b/4096-tokens-float-scales",
    "paged_attention/llama-3-8b/prefill-pages-of-128",
    "fused_moe/qwen3-30b-a3b/8192-tokens-forward",
)


@pytest.mark.parametrize("name", slow_except(COMPILED, COMPILED[1]))
def test_each_schedule_compiles_to_the_instructions_that_it_is_for(name):
    workload = workload_named(name)
    call = workload.prepare(Inputs("meta"))
    with compile_for("sm_90"):
        candidates = list(schedules(call))
    assert candidates
    for lookup, config, changed in candidates:
        with compile_for("sm_90") as binaries, forced(lookup, config):
            call()
        checked(binaries)
        wanted = {"tma": "UTMALDG"}
        opcodes = [wanted[name] for name in changed if name in wanted and vars(config)[name]]
        if changed == ["use_pdl"]:
            assert not any(binary.count(("ACQBULK",)) for binary in binaries)
        opcodes += ["QGMMA"] * (vars(config).get("widen") == "fp8")
        for opcode in opcodes:
            assert any(binary.count((opcode,)) for binary in binaries), (config, opcode)


def test_a_tma_call_notices_an_address_that_it_cant_read(kernels):
    make = Inputs(DEVICE)
    w, offsets, rows = make.weight(1, 16, 64), make.indices([8]), make.normal(8 * 64 + 1)
    aligned, shifted = rows[:-1].view(8, 64), rows[1:].view(8, 64)
    for lookup, config, _ in schedules(lambda: fusedops.grouped_gemm(aligned, w, offsets)):
        with forced(lookup, config):
            for x in [aligned, aligned, shifted]:
                assert disagreement(fusedops.grouped_gemm(x, w, offsets), x @ w[0].T) is None


def test_no_hazard_comes_of_choosing_tma_for_a_short_tile_of_gate_and_up():
    call = workload_named("fused_moe/qwen3-30b-a3b/1-tokens-forward").prepare(Inputs("meta"))
    with compile_for("sm_90") as binaries:
        lookup, config, _ = next(each for each in schedules(call) if "tma" in each[2])
        with forced(lookup, config):
            call()
    assert "n=1536" in lookup.shape_class
    checked(binaries)
