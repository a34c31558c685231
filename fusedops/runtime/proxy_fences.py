"""Adds the proxy fence that Triton before 3.7.1 leaves out between `cp.async` and `wgmma`.

`cp.async` writes shared memory through the generic proxy, and `wgmma` reads it through the async
proxy. The PTX manual requires a `fence.proxy.async` in between. Triton's change 9610 puts one
before the first `wgmma` after each wait for the copies, and so does this module.
"""

import re

from torch.torch_version import TorchVersion

_FENCE = "\tfence.proxy.async.shared::cta;"
_LABEL = re.compile(r"(\$L__BB\w+):")
_BRANCH = re.compile(r"\s*(@\S+\s+)?bra(?:\.uni)?\s+(\$L__BB\w+);")
_COPIES_LAND = re.compile(r"\bcp\.async\.wait_(group|all)\b")
_WGMMA = re.compile(r"\bwgmma\.(fence|mma_async)\b")
# A predicated fence may not run, and so doesn't count.
_IS_FENCED = re.compile(r"\s*fence\.proxy\.async(\.shared::\w+)?;")
# An indirect branch starts a partition of a warp-specialised kernel, which other warps run.
_PATH_ENDS = re.compile(r"\s*(ret;|exit;|brx\.idx\b)")


def are_left_out() -> bool:
    """Whether the installed Triton lacks change 9610."""
    import triton

    return TorchVersion(triton.__version__) < "3.7.1"


def add_proxy_fences(ptx: str) -> str:
    lines = ptx.split("\n")
    for index in sorted(unfenced_wgmmas(lines), reverse=True):
        lines.insert(index, _FENCE)
    return "\n".join(lines)


def unfenced_wgmmas(lines: list[str]) -> set[int]:
    """The first `wgmma` on each path from a wait for `cp.async` that meets no fence."""
    labels = {label[1]: index for index, line in enumerate(lines) if (label := _LABEL.match(line))}
    pending = [index for index, line in enumerate(lines) if _COPIES_LAND.search(line)]
    visited, unfenced = set(), set()
    while pending:
        index = pending.pop()
        if index in visited:
            continue
        visited.add(index)
        line = lines[index]
        if _WGMMA.search(line):
            unfenced.add(index)
        elif branch := _BRANCH.match(line):
            is_conditional, target = branch.groups()
            pending += [labels[target], index + 1] if is_conditional else [labels[target]]
        elif not (_IS_FENCED.match(line) or _PATH_ENDS.match(line)):
            pending.append(index + 1)
    return unfenced
