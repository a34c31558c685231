import sys

import pytest

from fusedops.cli.app import main


@pytest.fixture
def run(monkeypatch, capsys):
    """Run `fusedops ARGS`, and return its exit code, stdout and stderr."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["fusedops", *map(str, args)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0, *capsys.readouterr()

    return run
