"""Triton's interpreter, corrected to compute what a GPU would, with bounds checks and counts.

It has its own IR builder, and changes `triton.language` only while one of our launches runs, so
other people's kernels never see it. Programs run one after another and have no warps: races and
missing fences stay invisible.
"""

from fusedops.runtime.interpreter.bounds import OutOfBoundsError
from fusedops.runtime.interpreter.counts import count_launches
from fusedops.runtime.interpreter.executor import interpret

__all__ = ["OutOfBoundsError", "count_launches", "interpret"]
