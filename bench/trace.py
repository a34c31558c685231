"""Request lengths for ragged batches: from a trace file, or from a built-in distribution."""

import csv
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from fusedops.runtime.files import read_text

MAX_BYTES = 256 * 2**20
MAX_LINES = 2**23
MAX_TOKENS = 2**20
_ROWS_BEYOND_CHANCE = 8
_PROMPT_COLUMNS = ("contexttokens", "prompttokens", "inputtokens")
_OUTPUT_COLUMNS = ("generatedtokens", "outputtokens", "completiontokens")
_TIME_COLUMNS = ("timestamp", "arrivaltime", "seconds")
_NUMBER = re.compile(r"\d+([.,]\d+)?(e[+-]?\d+)?", re.I)
_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# Times that all lie in one of these ranges may be something other than seconds.
_OTHER_UNITS = {
    "a spreadsheet's times of day": (1e-9, 1),
    "a spreadsheet's serial dates": (25569, 73051),  # 1970 to 2100
    "milliseconds or less since 1970": (1e11, float("inf")),
}
# The first cell of a row that a spreadsheet adds under its data.
_SUMMARY = re.compile(r"(grand |sub-?)?(totals?|sum|average|avg|mean|median|count|min|max):?", re.I)


@dataclass(frozen=True)
class Trace:
    name: str
    requests: list[tuple[int, int]]  # prompt and output lengths

    def shortened(self, longest: int) -> "Trace":
        return Trace(self.name, [(1 + p % longest, o % longest) for p, o in self.requests])

    def decoding(self, count: int, seed: int = 0) -> list[tuple[int, int]]:
        """(queries, keys) of requests caught somewhere in their output."""
        rng = random.Random(seed)
        drawn = rng.choices(self.requests, k=count)
        return [(1, prompt + rng.randint(1, max(output, 1))) for prompt, output in drawn]

    def mixed(self, count: int, chunk: int = 512, seed: int = 0) -> list[tuple[int, int]]:
        """As `decoding`, with one request in sixteen at some chunk of its prompt."""
        rng = random.Random(seed + 1)
        batch = self.decoding(count, seed)
        for index in range(0, count, 16):
            prompt = rng.choice(self.requests)[0]
            start = rng.randrange(0, prompt, chunk)
            batch[index] = (min(chunk, prompt - start), min(start + chunk, prompt))
        return batch

    def prompts(self, tokens: int, seed: int = 0) -> list[int]:
        """Whole prompts that add up to `tokens`; the last is cut to fit."""
        rng, lengths = random.Random(seed), list[int]()
        while sum(lengths) < tokens:
            lengths.append(min(rng.choice(self.requests)[0], tokens - sum(lengths)))
        return lengths


def built_in_trace() -> Trace:
    """Log-normal lengths with the medians and 90th percentiles of Azure's 2023 conversation trace
    (Patel et al., "Splitwise"): 1,020 and 2,735 tokens in, 129 and 424 out.
    """
    rng = random.Random(0)

    def length(median: int, sigma: float) -> int:
        return min(1 + int(median * rng.lognormvariate(0, sigma)), 16384)

    return Trace("built-in", [(length(1020, 0.77), length(129, 0.93)) for _ in range(4096)])


class _Row(NamedTuple):
    line: int
    prompt: int
    output: int
    time: str
    time_column: str


def read_trace(path: Path) -> Trace:
    """A CSV file with a column of prompt lengths and one of output lengths."""
    return Trace(path.name, [(row.prompt, row.output) for row in _read_rows(path)])


def read_arrivals(path: Path) -> list[tuple[float, int, int]]:
    """Each request's seconds after the first one and its two lengths, in order of arrival."""
    rows = _read_rows(path)
    if len({bool(_NUMBER.fullmatch(row.time)) for row in rows if row.time}) > 1:
        raise ValueError(f"{path}: TIMESTAMP holds both numbers and dates, expected one kind")
    timed = sorted((_seconds(path, row), row.prompt, row.output) for row in rows)
    if rows[0].time_column != "seconds" and _NUMBER.fullmatch(rows[0].time):
        for unit, (low, high) in _OTHER_UNITS.items():
            if low <= timed[0][0] and timed[-1][0] < high:
                raise ValueError(
                    f"{path}: line {rows[0].line} has a TIMESTAMP of {rows[0].time!r}, and the "
                    f"column may hold {unit}: write times such as 2023-11-16 18:15:46.68, "
                    "or name the column 'seconds' if it holds those"
                )
    return [(seconds - timed[0][0], prompt, output) for seconds, prompt, output in timed]


def _seconds(path: Path, row: _Row) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", row.time):
        return float(row.time)
    try:
        moment = datetime.fromisoformat(row.time)
    except ValueError:
        raise ValueError(
            f"{path}: line {row.line} has a TIMESTAMP of {row.time!r}, "
            "expected seconds or a time such as 2023-11-16 18:15:46.68"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _read_rows(path: Path) -> list[_Row]:
    text = read_text(path, MAX_BYTES)
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"{path} has more than {MAX_LINES} lines: pass a part of it")
    try:
        rows = list(_rows(text.split("\n")))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    if not rows:
        raise ValueError(f"{path} holds no request with a prompt")
    return rows


def _rows(lines: list[str]) -> Iterator[_Row]:
    start, delimiter, names, columns = _header(lines)
    width, time_column = len(names), names[columns[-1]]
    rows = csv.reader(lines[start + 1 :], delimiter=delimiter)
    count, sums, total_line = 0, (0, 0), None
    for cells in rows:
        line = start + 1 + rows.line_num
        first = next((cell.strip() for cell in cells if cell.strip()), None)
        if first is None or _SUMMARY.fullmatch(first):
            continue
        if any(cells[width:]):
            raise ValueError(f"line {line} has {len(cells)} cells, and the header {width}")
        values = [cells[column].strip() if column < len(cells) else "" for column in columns]
        prompt, output = (_length(line, value) for value in values[:2])
        # A total without a known label. Among the first rows it counts only if it is the last.
        if count >= 2 and prompt and (prompt, output) == sums:
            total_line = total_line or line
        elif count < _ROWS_BEYOND_CHANCE:
            total_line = None
        count, sums = count + 1, (sums[0] + prompt, sums[1] + output)
        if prompt:
            yield _Row(line, prompt, output, values[2] if len(values) > 2 else "", time_column)
    if total_line:
        raise ValueError(f"line {total_line} is the total of the lines above it: delete it")


def _length(line: int, value: str) -> int:
    if _NUMBER.fullmatch(value) and not _MAY_BE_THOUSANDS.fullmatch(value):
        number = float(value.replace(",", "."))
        if number.is_integer() and number <= MAX_TOKENS:
            return int(number)
    raise ValueError(
        f"line {line} has a length of {value!r}, expected a whole number up to {MAX_TOKENS}, "
        "with no separator for thousands"
    )


def _header(lines: list[str]) -> tuple[int, str, list[str], list[int]]:
    """The first line that names both lengths, its delimiter and cells, and the columns' places."""
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            (cells,) = csv.reader([line.lower()], delimiter=delimiter)
            cells = [re.sub(r"[\s_-]", "", cell) for cell in cells]
            places = [
                [place for place, cell in enumerate(cells) if cell in names]
                for names in (_PROMPT_COLUMNS, _OUTPUT_COLUMNS, _TIME_COLUMNS)
            ]
            if all(places[:2]):
                return number, delimiter, cells, [found[0] for found in places if found]
    raise ValueError("no header names the columns ContextTokens and GeneratedTokens")
