"""Every family in transformers is right when patched, or raises, or is left alone and reported."""

import pytest

from tests.integrations.family_walk import check_family, documented_rows
from tests.integrations.tiny_families import ALL_FAMILIES

# One of each way to go wrong: positions that never reach attention, M-RoPE, chunks, keyword
# arguments that are dropped, learned positions, three kinds of recurrence, and its own attention.
QUICK = """ministral3 qwen2_5_vl llama4_text moshi nemotron gpt2 qwen3_next minimax
recurrent_gemma gptj""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ALL_FAMILIES],
)
def test_a_family_does_what_the_docs_say(family):
    row = check_family(family)
    # A transformers newer than the pinned one has families that the docs don't list.
    assert row == documented_rows().get(family, row)


def test_the_docs_list_the_families():
    assert set(QUICK) <= documented_rows().keys()
