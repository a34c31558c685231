"""The GEMM that widens its weights first, which is sm_100's default for integer scales."""

from functools import partial

import pytest
import torch

import fusedops
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.tuning import Lookup, forced, lookups_of
from tests.gemm.weights import random_weight
from tests.support import DEVICE, randn


def test_sm_100s_candidates_give_the_references_bits(kernels):
    if DEVICE == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("its tiles need a data-centre card's shared memory")
    weight, _ = random_weight("int4", 72, 320)
    with fusedops.backend("reference"):
        x = fusedops.quantize_activation(randn(100, 320, dtype=torch.bfloat16), weight)
        call = partial(fusedops.w4a4_linear, x, weight, randn(72, dtype=torch.bfloat16))
        expected = call()
    (lookup,) = (each for each in lookups_of(call) if each.kernel == "w4a4_gemm")
    on_sm_100 = Lookup(lookup.kernel, (256, *lookup.key[1:-1], KNOWN_DEVICES["sm_100"]))
    widened = [config for config in on_sm_100.candidates() if config.widen]
    assert [config.tma for config in widened] == [False, True]
    for config in widened:
        with forced(lookup, config):
            assert torch.equal(call(), expected)
