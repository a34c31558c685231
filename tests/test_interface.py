"""The released interface holds, and private names stay where they belong."""

import json
import re
from pathlib import Path

import pytest

from tests import api_reference
from tests.interface import RECORD, breaks, describe

PACKAGE = Path(__file__).parent.parent / "fusedops"


def test_nothing_in_the_record_is_broken():
    assert list(breaks(json.loads(RECORD.read_text()), describe())) == []


def test_the_record_holds_everything_that_is_public():
    assert json.loads(RECORD.read_text()) == describe(), "run python -m tests.interface"


@pytest.mark.parametrize(
    ("current", "count"),
    [
        (["x", "eps=1", "bias=None", "*mode='a'", "*new=0"], 0),
        (["x", "eps=1", "mode='a'"], 0),
        (["eps=1", "x", "*mode='a'"], 1),
        (["x", "eps=2", "*mode='a'"], 1),
        (["x", "eps=1"], 1),
        (["x", "eps=1", "*mode='a'", "*required"], 1),
    ],
)
def test_a_break_is_told_from_an_addition(current, count):
    assert len(list(breaks({"f": ["x", "eps=1", "*mode='a'"]}, {"f": current}))) == count


def test_the_api_reference_is_generated_from_the_docstrings():
    page = api_reference.PAGE.read_text(encoding="utf-8")
    assert page == api_reference.render(), "run python -m tests.api_reference"


def test_private_torch_and_triton_names_are_in_one_module():
    private = re.compile(r"\b(torch|triton)(\.\w+)*(\.| import )_[a-zA-Z]")
    users = {path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text("utf-8"))}
    assert users == {"compat.py"}
