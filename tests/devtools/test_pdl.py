"""What decode's kernels do before their PDL wait, read from their SASS."""

import re

import pytest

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
