"""What decode's kernels do before their PDL wait, read from their SASS."""

import re

import pytest

from tests.devtools.support import compiled, workload_named

GLOBAL_ACCESS = re.compile(r"\b(LDG|STG|LDGSTS|ATOMG|REDG?|UTMALDG)\b")


@pytest.mark.parametrize(
    ("name", "prefetches"),
    [
        ("w4a4_linear/llama-3-8b/1-tokens", True),
        ("gated_linear/llama-3-8b/1-tokens", True),
        ("sample/llama-3-8b/top-k-and-top-p", False),
        ("paged_attention/llama-3-8b/planned-decode", False),
    ],
)
def test_nothing_but_a_prefetch_of_weights_comes_before_the_wait(name, prefetches):
    for binary in compiled(workload_named(name)):
        before, wait, _ = binary.assembly.partition("ACQBULK")
        assert wait, binary.name
        assert binary.compiled.metadata.launch_pdl
        assert not GLOBAL_ACCESS.search(before), binary.name
        assert ("CCTL.E.PF2" in before) == prefetches
