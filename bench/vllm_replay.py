"""Replays a trace, with its arrival times, against `vllm serve` under each attention backend."""

import contextlib
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import Annotated, Any

import rich
import typer
from rich.table import Table

from bench.trace import built_in_trace, read_arrivals

Arrival = tuple[float, int, int]  # seconds, and the lengths of the prompt and the output

_VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
_HOST = "127.0.0.1"
# vLLM's client draws prompts from Python's string hash, so a fixed one gives equal prompts.
_ENVIRONMENT = {"VLLM_HOST_IP": _HOST, "VLLM_NO_USAGE_STATS": "1", "PYTHONHASHSEED": "0"}
_BUILT_IN_RATE = 4.0  # requests per second
_CHUNK = 16  # vLLM's client makes a prompt of chunks of this many tokens, each named by a number
_FIGURES = {
    "output_throughput": "output tokens/s",
    "median_ttft_ms": "first token, median ms",
    "p99_ttft_ms": "first token, p99 ms",
    "median_tpot_ms": "per token, median ms",
    "p99_tpot_ms": "per token, p99 ms",
}


def main(
    model: str,
    serve_arguments: Annotated[
        list[str] | None, typer.Argument(help="For `vllm serve`, after `--`.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="A CSV file with arrival times.")] = None,
    requests: Annotated[int, typer.Option(min=1, help="How many of the first to replay.")] = 512,
    speedup: Annotated[float, typer.Option(min=1e-3, help="Divides the arrival times.")] = 1.0,
    shared_prefix: Annotated[
        int, typer.Option(min=0, help="Leading tokens that all prompts have in common.")
    ] = 0,
    backend: Annotated[
        list[str] | None, typer.Option(help="By default, `default` and FUSEDOPS.")
    ] = None,
    results: Annotated[Path | None, typer.Option(help="A JSON file for all the figures.")] = None,
) -> None:
    """Replay a trace against `vllm serve MODEL`, and compare attention backends."""
    try:
        arrivals = (read_arrivals(trace) if trace else built_in_arrivals())[:requests]
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None
    arrivals = [(seconds / speedup, prompt, output) for seconds, prompt, output in arrivals]
    measured = {}
    for name in backend or ["default", "FUSEDOPS"]:
        choice = [] if name == "default" else ["--attention-backend", name]
        with serving(model, [*choice, *(serve_arguments or [])]) as port:
            # The first replay compiles kernels. It has other prompts, so it fills no prefix cache.
            for replay_number in range(2):
                entries = trace_entries(arrivals, shared_prefix, replay_number)
                measured[name] = _replay(model, port, entries)
        if results:
            results.write_text(json.dumps(measured, indent=1))
    table = Table("", *measured)
    for key, label in _FIGURES.items():
        table.add_row(label, *(f"{figures[key]:,.1f}" for figures in measured.values()))
    rich.print(table)


def built_in_arrivals() -> list[Arrival]:
    """The built-in trace's lengths, arriving as a Poisson process."""
    rng, lengths = random.Random(0), built_in_trace().requests
    times = itertools.accumulate((rng.expovariate(_BUILT_IN_RATE) for _ in lengths), initial=0.0)
    return [(seconds, *each) for seconds, each in zip(times, lengths, strict=False)]


def trace_entries(arrivals: list[Arrival], shared_prefix: int, salt: int) -> list[dict[str, Any]]:
    """The requests as vLLM's `timed_trace` data set describes them."""
    entries = []
    for number, (seconds, prompt, output) in enumerate(arrivals):
        owners = (
            "all" if end <= shared_prefix else number for end in itertools.count(_CHUNK, _CHUNK)
        )
        chunks = [f"{salt}-{next(owners)}-{start}" for start in range(0, prompt, _CHUNK)]
        lengths = {"input_length": prompt, "output_length": max(output, 1)}
        entries.append({"timestamp": seconds, "hash_ids": chunks, **lengths})
    return entries


@contextlib.contextmanager
def serving(model: str, arguments: list[str]) -> Iterator[int]:
    """Run `vllm serve` on loopback, and give its port once it listens."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [*_VLLM, "serve", model, "--host", _HOST, "--port", str(port), *arguments]
    with subprocess.Popen(command, env=os.environ | _ENVIRONMENT, stdout=2) as server:
        try:
            while not _is_healthy(port):
                if server.poll() is not None:
                    raise SystemExit("vLLM stopped as it started, for the reason above.")
                time.sleep(1)
            yield port
        finally:
            server.terminate()


def _is_healthy(port: int) -> bool:
    with contextlib.closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


def _replay(model: str, port: int, entries: list[dict[str, Any]]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        trace, result = Path(folder, "trace.jsonl"), Path(folder, "result.json")
        trace.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
        command = [
            *(*_VLLM, "bench", "serve", "--model", model, "--host", _HOST, "--port", str(port)),
            *("--dataset-name", "timed_trace", "--dataset-path", str(trace), "--self-timed"),
            *("--timed-trace-chunk-hash-size", str(_CHUNK), "--num-prompts", str(len(entries))),
            *("--ignore-eos", "--temperature", "0", "--save-result"),
            *("--result-filename", str(result)),
        ]
        subprocess.run(command, env=os.environ | _ENVIRONMENT, stdout=2, check=True)
        figures: dict[str, Any] = json.loads(result.read_text())
    if figures["failed"]:
        raise SystemExit(
            f"{figures['failed']} of {len(entries)} requests failed. "
            "Is one of them longer than the model's length?"
        )
    return figures


if __name__ == "__main__":
    typer.run(main)
