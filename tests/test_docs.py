"""The manual's Python examples run."""

import re
from pathlib import Path

import pytest

from tests.support import needs_triton

ROOT = Path(__file__).parent.parent


def examples():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            marks = [pytest.mark.hub] * ("LLM(" in code) + [needs_triton] * ("devtools" in code)
            yield pytest.param(code, id=f"{page.name}-{index}", marks=marks)


@pytest.mark.parametrize("code", list(examples()))
def test_example_runs_and_leaves_no_nan(code):
    names = {}
    exec(code, names)
    assert not [name for name in ("y", "out") if name in names and names[name].isnan().any()]
