"""Runs a function as several ranks, in processes that meet over loopback."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import fusedops

# Forked from a server that has imported these once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


def _rank(function, rank, size, folder, backend, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), size, rank)
    try:
        with fusedops.backend(backend):
            outcome = {"result": function(rank, size, *args)}
    except BaseException:
        outcome = {"error": traceback.format_exc()}
    torch.save(outcome, folder / str(rank))


def run_ranks(function, size, *args, backend="auto", may_die=()):
    """Each rank's result of `function(rank, size, *args)`; None for one that was meant to die."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _CONTEXT.Process(target=_rank, args=(function, rank, size, folder, backend, args))
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(600)
        finally:
            for process in processes:
                process.kill()
        paths = [folder / str(rank) for rank in range(size)]
        outcomes = [torch.load(path) if path.exists() else {} for path in paths]
    assert not (errors := [each["error"] for each in outcomes if "error" in each]), "\n".join(
        errors
    )
    assert [rank for rank, each in enumerate(outcomes) if not each] == list(may_die)
    return [each.get("result") for each in outcomes]
