"""Caps on memory and time, under which oversize input must be refused."""

import contextlib
import re
import signal
import sys
from pathlib import Path

import pytest


@contextlib.contextmanager
def refused_within_caps(message, error=ValueError, more_mib=512, cpu_seconds=10):
    if sys.platform != "linux":
        pytest.skip("the caps are Linux's")
    import resource

    def give_up(*_):
        pytest.fail(f"no refusal in {cpu_seconds} s of CPU time")

    (kib,) = re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_DATA),
        signal.signal(signal.SIGPROF, give_up),
    )
    resource.setrlimit(resource.RLIMIT_DATA, (int(kib) * 2**10 + more_mib * 2**20, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        with pytest.raises(error, match=message):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
