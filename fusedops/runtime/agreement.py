"""Whether a result is right, judged row by row, since one figure for it all can hide a bad row."""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.compat import pytree

# Of a row's largest value. Two correct bf16 results differ by a few roundings of 2 ** -8.
TOLERANCE = 0.04
TOLERANCES = {torch.bfloat16: TOLERANCE, torch.float16: 0.005, torch.float32: 1e-4}
_VALUES_AT_ONCE = 2**23


def disagreement(result: Any, expected: Any, tolerance: float = TOLERANCE) -> str | None:
    """What is wrong with `result`, or None. Both are tensors, or nests of them."""
    ours, theirs = _tensors(result), _tensors(expected)
    if [t.numel() for t in ours] != [t.numel() for t in theirs]:
        return f"shapes {[list(t.shape) for t in ours]}, expected {[list(t.shape) for t in theirs]}"
    for index, (actual, wanted) in enumerate(zip(ours, theirs, strict=True)):
        error = _worst_row_error(actual, wanted)
        if not error <= tolerance:
            return f"output {index} has a row that is off by {error:.3g} of its size"
    return None


def worst_row_error(result: Any, expected: Any) -> float:
    """The largest error in any row of two nests of tensors, as a share of the row's size."""
    pairs = zip(_tensors(result), _tensors(expected), strict=True)
    return torch.tensor([_worst_row_error(*pair) for pair in pairs]).max().item()  # keeps a NaN


def spoil(result: Any) -> None:
    """The next run may be handed this memory, and must not pass on what is left in it."""
    for tensor in _tensors(result):
        tensor.fill_(torch.nan if tensor.is_floating_point() else 1)


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf.detach() for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def _worst_row_error(actual: Tensor, wanted: Tensor) -> float:
    if wanted.numel() == 0:
        return 0.0
    # A token's heads make one row: a single head's gradient can cancel to nearly nothing.
    width = wanted.shape[-2:].numel() if wanted.ndim > 2 else wanted.shape[-1:].numel()
    pieces = (
        tensor.reshape(-1, width).split(_VALUES_AT_ONCE // width + 1) for tensor in (actual, wanted)
    )
    errors, sizes = [], []
    for ours, theirs in zip(*pieces, strict=True):
        errors.append(torch.where(ours == theirs, 0, ours.float() - theirs.float()).abs().amax(1))
        sizes.append(theirs.float().nan_to_num(0, 0, 0).abs().amax(1))
    size = torch.cat(sizes)
    # A row that cancels to nearly zero keeps the rounding errors of an ordinary one.
    floor = size.mean().clamp(min=1e-30)
    return (torch.cat(errors) / torch.maximum(size, floor)).max().item()
