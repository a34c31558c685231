"""`fusedops quantize --out` keeps its permissions, and a failed run leaves nothing behind."""

import os
import resource
import signal

import pytest
import torch

from fusedops.engine.quantizing import folder
from fusedops.engine.quantizing.output_folder import new_folder
from tests.engine.tiny import save_tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    save_tiny(path := tmp_path_factory.mktemp("m"), num_hidden_layers=1, max_position_embeddings=8)
    return path


def test_a_parent_that_takes_no_folder_is_named(tmp_path):
    (parent := tmp_path / "file").touch()
    with pytest.raises(OSError, match="file can't take a new folder"), new_folder(parent / "out"):
        pass


@pytest.mark.parametrize("mode", [0o700, 0o2770])
def test_an_empty_folder_keeps_its_mode(tmp_path, mode):
    (out := tmp_path / "out").mkdir()
    out.chmod(mode)
    with new_folder(out) as draft:
        assert draft.stat().st_mode & 0o7777 == mode
        (draft / "weights").touch()
    assert (out.stat().st_mode & 0o7777, os.listdir(out)) == (mode, ["weights"])


def test_a_write_that_fails_is_one_line(model, tmp_path, run):
    """A limit on the size of files fails inside safetensors, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, limits[1]))
    try:
        code, _, err = run("quantize", "--model", model, "--out", tmp_path / "a/b", "--samples=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, err.count("\n"), os.listdir(tmp_path)) == (1, 1, [])
    assert err.startswith("error: can't write the model")


def test_sigterm_leaves_nothing(model, tmp_path, run, monkeypatch):
    monkeypatch.setattr(folder, "write_settings", lambda *_: signal.raise_signal(signal.SIGTERM))
    code, _, err = run("quantize", "--model", model, "--out", tmp_path / "q", "--samples=1")
    assert (code, err, os.listdir(tmp_path)) == (143, "error: stopped by SIGTERM\n", [])
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_rerun_names_what_a_killed_run_left(tmp_path):
    (leftover := tmp_path / ".q[1].0123abcd.partial").mkdir()
    with pytest.warns(UserWarning, match="0123abcd.partial is left"), new_folder(tmp_path / "q[1]"):
        pass
    assert leftover.exists()
