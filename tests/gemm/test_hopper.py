"""The Gluon GEMM: its values on a Hopper card, simulated or not, and its schedule in SASS."""

import contextlib
import re

import pytest
import torch

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.runtime.tuning import forced, lookups_of
from tests.support import needs_triton, randn

pytestmark = needs_triton


@contextlib.contextmanager
def tuned_for_gluon(call):
    (lookup,) = (each for each in lookups_of(call) if each.kernel == "w4a4_gemm")
    (config,) = (each for each in lookup.candidates() if each.gluon)
    with forced(lookup, config):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("features", "group_size"),
    [(1408, 64), (96, 32), pytest.param(640, None, marks=pytest.mark.slow)],
)
def test_it_gives_the_references_bits(kernels, features, group_size):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    x, bias = randn(2, 515, features, dtype=torch.bfloat16), randn(130)
    w = randn(130, features) * randn(features).exp()
    weight = fusedops.quantize_weight(w, group_size=group_size)
    with fusedops.backend("reference"):
        quantized = fusedops.quantize_activation(x, weight)
        expected = fusedops.w4a4_linear(quantized, weight, bias)
    with tuned_for_gluon(lambda: fusedops.w4a4_linear(quantized, weight, bias)):
        for given in (quantized, x):
            assert torch.equal(fusedops.w4a4_linear(given, weight, bias), expected)


def test_it_unpacks_the_next_weights_while_wgmma_runs():
    from fusedops.devtools.offline import compile_for

    make = Inputs("meta")
    x, weight = make.normal(4096, 14336), fusedops.quantize_weight(make.weight(4096, 14336))
    with compile_for("sm_90") as binaries, tuned_for_gluon(lambda: fusedops.w4a4_linear(x, weight)):
        fusedops.w4a4_linear(x, weight)
    binary = binaries[-1]
    assert (binary.name, binary.spill_bytes) == ("w4a4_hopper_kernel", 0)
    # Both waits in the loop leave a wgmma in flight. Only the one after the loop drains them.
    assert re.findall(r"DEPBAR.LE gsb0, 0x(\d)", binary.assembly) == ["1", "1", "0"]
    # Each half's registers are written only while the other half's wgmma is the one in flight.
    first, second, _ = binary.assembly.partition("TRYWAIT")[2].split("DEPBAR.LE gsb0, 0x1")
    for own, other in ((first, second), (second, first)):
        starts = map(int, re.findall(r"IGMMA\S+ R\d+, R(\d+)", own))
        weights = {start + offset for start in starts for offset in range(4)}
        assert len(weights) == 8
        assert weights <= written_registers(own.partition("IGMMA")[0])
        assert not weights & written_registers(own.partition("IGMMA")[2] + other)


def written_registers(sass):
    return set(map(int, re.findall(r"\*/\s+(?:@\S+ )?[A-Z][\w.]+ R(\d+),", sass)))
