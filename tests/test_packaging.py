"""What users install works from outside the checkout. Building needs the package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fusedops import LLM
from fusedops.runtime.tables import Table
from tests.engine.tiny import add_byte_tokenizer, greedy, save_tiny
from tests.support import needs_triton

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys, torch, fusedops
from fusedops.runtime.tables import tables_for
assert fusedops.__file__.startswith(sys.argv[1]) and tables_for("a card")[0].entries == {"norm": {}}
assert fusedops.__path__ and fusedops.integrations.transformers.register() is None
with fusedops.backend("triton"):
    assert fusedops.rms_norm(torch.full((2, 8), 3.0), torch.ones(8), 0).eq(1).all()
"""


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_ops_and_the_command(tmp_path, source):
    copy, site, model = tmp_path / "copy", tmp_path / "site", tmp_path / "model"
    shutil.copytree(ROOT / "fusedops", copy / "fusedops", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    Table(copy / "fusedops/runtime/tuned/a-card.json", "a card", {"norm": {}}).save()

    def run(*command, **options):
        return subprocess.check_output(command, cwd=tmp_path, **options).decode()

    pip = sys.executable, "-m", "pip", "--quiet"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
            run(*git, *step)
        package = f"git+{copy.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, package)

    environment = os.environ | {"PYTHONPATH": str(site)}
    run(sys.executable, "-c", PROGRAM, site, env=environment)
    save_tiny(model, vocab_size=257)
    add_byte_tokenizer(model)
    text = run(
        site / "bin/fusedops", "generate", "--model", model, "--max-tokens=4", "hi", env=environment
    )
    assert text == LLM(model).generate("hi", greedy(4))[0].outputs[0].text + "\n"
