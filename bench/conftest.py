"""The suite's options, and one pytest item for each case and implementation."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from bench.case import make_settings
from bench.cases import CASES
from bench.store import read_results

_MOST_ATTEMPTS = 2


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--family", action="append", choices=list(CASES))
    parser.addoption("--request-trace", type=Path, help="a CSV file of request lengths")
    parser.addoption("--smoke", action="store_true", help="tiny shapes on CPU")
    parser.addoption("--results", type=Path, help="the results.json to resume and add rows to")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "implementation" in metafunc.fixturenames:
        metafunc.parametrize("family, case, implementation", list(_items(metafunc.config)))


def _items(config: pytest.Config) -> Iterator[object]:
    settings = make_settings(config.getoption("smoke"), config.getoption("request_trace"))
    path = config.getoption("results")
    rows = read_results(path)["rows"] if path else {}
    for family in config.getoption("family") or CASES:
        for case in CASES[family](settings):
            for name in case.implementations:
                row = rows.get(f"{case.name} {name}")
                # A row that has taken its process down twice would otherwise block all after it.
                if row is None or (
                    row["status"] == "unfinished" and row["attempts"] < _MOST_ATTEMPTS
                ):
                    yield pytest.param(family, case, name, id=f"{case.name} {name}")
