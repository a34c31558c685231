"""The suite's options, and one pytest item for each case and implementation."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from bench.case import OURS, make_settings
from bench.cases import CASES
from bench.store import read_results

_MOST_ATTEMPTS = 2
# Peers that compile or autotune come in later passes, so that they can't starve the other rows.
_SLOW_TO_START = {
    **dict.fromkeys(["torch._grouped_mm", "torch._scaled_mm", "torch._int_mm", "torch.compile"], 1),
    "flex-attention": 1,
    "liger": 2,
    "fla": 2,
    "flashinfer": 3,
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--family", action="append", choices=list(CASES))
    parser.addoption("--request-trace", type=Path, help="a CSV file of request lengths")
    parser.addoption("--smoke", action="store_true", help="tiny shapes")
    parser.addoption("--results", type=Path, help="the results.json to resume and add rows to")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "implementation" in metafunc.fixturenames:
        metafunc.parametrize("family, case, implementation", list(_items(metafunc.config)))


def _items(config: pytest.Config) -> Iterator[object]:
    settings = make_settings(config.getoption("smoke"), config.getoption("request_trace"))
    path = config.getoption("results")
    rows = read_results(path)["rows"] if path else {}
    for family in config.getoption("family") or CASES:
        pairs = [(case, name) for case in CASES[family](settings) for name in case.implementations]
        # Whatever has taken its process down twice would otherwise block all that follows it.
        stuck = {
            key if row["implementation"] == OURS else row["implementation"]
            for key, row in rows.items()
            if (row["family"], row["status"]) == (family, "unfinished")
            and row["attempts"] >= _MOST_ATTEMPTS
        }
        for case, name in sorted(pairs, key=lambda pair: _SLOW_TO_START.get(pair[1], 0)):
            key = f"{case.name} {name}"
            is_open = key not in rows or rows[key]["status"] == "unfinished"
            if is_open and not stuck & {key, name}:
                yield pytest.param(family, case, name, id=key)
