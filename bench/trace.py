"""Request lengths for ragged batches: from a trace file, or from a built-in distribution."""

import csv
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 256 * 2**20
MAX_TOKENS = 2**20
_ROWS_BEYOND_CHANCE = 8
_PROMPT_COLUMNS = ("contexttokens", "prompt_tokens", "input_tokens")
_OUTPUT_COLUMNS = ("generatedtokens", "output_tokens", "completion_tokens")
_TIME_COLUMNS = ("timestamp", "arrival_time")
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


def read_trace(path: Path) -> Trace:
    """A CSV file with a column of prompt lengths and one of output lengths."""
    return Trace(path.name, [(row.prompt, row.output) for row in _read_rows(path)])


def read_arrivals(path: Path) -> list[tuple[float, int, int]]:
    """Each request's seconds after the first one and its two lengths, in order of arrival."""
    rows = _read_rows(path)
    timed = sorted((_seconds(path, row), row.prompt, row.output) for row in rows)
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
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB: pass a part of it")
    try:
        rows = list(_rows(path.read_text(encoding="utf-8-sig").splitlines()))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    if not rows:
        raise ValueError(f"{path} holds no request with a prompt")
    return rows


def _rows(lines: list[str]) -> Iterator[_Row]:
    start, delimiter, width, columns = _header(lines)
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
        for value in values[:2]:
            if not value.isdecimal() or int(value) > MAX_TOKENS:
                raise ValueError(
                    f"line {line} has a length of {value!r}, "
                    f"expected plain digits up to {MAX_TOKENS}"
                )
        prompt, output = map(int, values[:2])
        # A total without a known label. Among the first rows it counts only if it is the last.
        if count >= 2 and prompt and (prompt, output) == sums:
            total_line = total_line or line
        elif count < _ROWS_BEYOND_CHANCE:
            total_line = None
        count, sums = count + 1, (sums[0] + prompt, sums[1] + output)
        if prompt:
            yield _Row(line, prompt, output, values[2] if len(values) > 2 else "")
    if total_line:
        raise ValueError(f"line {total_line} is the total of the lines above it: delete it")


def _header(lines: list[str]) -> tuple[int, str, int, list[int]]:
    """The first line that names both lengths, its delimiter and width, and the columns' places."""
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            cells = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))]
            places = [
                [place for place, cell in enumerate(cells) if cell in names]
                for names in (_PROMPT_COLUMNS, _OUTPUT_COLUMNS, _TIME_COLUMNS)
            ]
            if all(places[:2]):
                return number, delimiter, len(cells), [found[0] for found in places if found]
    raise ValueError("no header names the columns ContextTokens and GeneratedTokens")
