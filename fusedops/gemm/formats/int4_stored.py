"""An int4 weight as users store it. This is a promise: every later release must read it.

Version 1, for a weight [..., N, K]:

- ``layout``: int64 [4]: the version, K, the group size (0 for none) and the Hadamard block.
- ``codes``: uint8 [..., N, ceil(K / 2)], code + 8, the lower feature in the low nibble.
- ``group_scales``: [..., N, ceil(K / group size)]: uint8 from 1 to 16, or fp32. One column of
  ones if there are no groups.
- ``row_scales``: fp32 [..., N].
- ``smoothing``: fp32 [K]; ones if there is none, so that every weight has the same keys.

Row scale times group scale times code, through the orthogonal Hadamard transform of each block (in
Sylvester's order) and then times the smoothing, is the weight.

Version 1 is a weight for 4-bit activations, unless a folder or a layer around it says otherwise. A
weight for 8 or 16 bits is stored as version 2, whose ``layout`` has that width as a fifth element.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.gemm.formats.packing import pack_nibbles, unpack_nibbles
from fusedops.runtime.sizes import ceil_div, count_groups

KEYS = ("layout", "codes", "group_scales", "row_scales", "smoothing")
# The format's own limits: they stay as they are when the kernels' change.
_GROUP_SIZES = (32, 64, 128)
_MAX_FEATURES = 65536
_MAX_GROUP_SCALE = 16
_MAX_ROTATION = 128


class Parts(NamedTuple):
    """A weight with a byte for each code, which is the easiest form to cut and join."""

    codes: Tensor  # int8 [..., N, K]
    group_scales: Tensor
    row_scales: Tensor
    smoothing: Tensor | None
    group_size: int | None
    rotation: int
    act_bits: int = 4


def to_state(parts: Parts) -> dict[str, Tensor]:
    features, smoothing = parts.codes.shape[-1], parts.smoothing
    biased = (F.pad(parts.codes, (0, features % 2)) + 8).to(torch.uint8)
    sizes = [features, parts.group_size or 0, parts.rotation]
    state = {
        "layout": torch.tensor([1, *sizes] if parts.act_bits == 4 else [2, *sizes, parts.act_bits]),
        "codes": pack_nibbles(biased),
        "group_scales": parts.group_scales,
        "row_scales": parts.row_scales,
        "smoothing": parts.row_scales.new_ones(features) if smoothing is None else smoothing,
    }
    return {key: tensor.contiguous() for key, tensor in state.items()}


def read_layout(state: Mapping[str, Tensor], prefix: str = "") -> tuple[int, int, int]:
    """K, the group size (0 for none) and the Hadamard block."""
    require, take = partial(_require, prefix, "layout"), partial(_take, state, prefix)
    version, *_ = take("layout", None, torch.int64).flatten()[:1].tolist() or [None]
    require(version in (1, 2), f"has format version {version}, expected 1 or 2")
    layout = take("layout", (4 if version == 1 else 5,), torch.int64).tolist()
    features, group_size, rotation, *act_bits = layout[1:]
    for bits in act_bits:
        require(bits in (4, 8, 16), f"has act_bits {bits}, expected 4, 8 or 16")
    require(0 < features <= _MAX_FEATURES, f"has K={features}, expected 1 to {_MAX_FEATURES}")
    require(
        group_size in (0, *_GROUP_SIZES), f"has group size {group_size}, expected 32, 64 or 128"
    )
    is_block = 0 < rotation <= (group_size or _MAX_ROTATION) and rotation.bit_count() == 1
    require(is_block and features % rotation == 0, f"has a bad Hadamard block, {rotation}")
    return features, group_size, rotation


def from_state(state: Mapping[str, Tensor], prefix: str = "") -> Parts:
    """Read a state dict. A ValueError names a faulty tensor, with `prefix` before its key."""
    require, take = partial(_require, prefix), partial(_take, state, prefix)
    features, group_size, rotation = read_layout(state, prefix)
    row_scales = take("row_scales", None, torch.float32)
    require("row_scales", row_scales.ndim in (1, 2), "is neither [N] nor [E, N]")
    codes = take("codes", (*row_scales.shape, ceil_div(features, 2)), torch.uint8)
    groups = (*row_scales.shape, count_groups(features, group_size))
    group_scales = take("group_scales", groups, torch.uint8, *[torch.float32] * bool(group_size))
    if group_scales.dtype == torch.uint8:
        largest = _MAX_GROUP_SCALE if group_size else 1
        is_inside = ((group_scales >= 1) & (group_scales <= largest)).all()
        require("group_scales", bool(is_inside), f"has a value outside 1 to {largest}")
    smoothing = take("smoothing", (features,), torch.float32)
    (act_bits,) = state["layout"][4:].tolist() or [4]
    needed = None if (smoothing == 1).all() else smoothing
    codes = unpack_nibbles(codes)[..., :features].view(torch.int8) - 8
    return Parts(codes, group_scales, row_scales, needed, group_size or None, rotation, act_bits)


def _require(prefix: str, key: str, holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(f"tensor {prefix}{key} {fault}")


def _take(
    state: Mapping[str, Tensor],
    prefix: str,
    key: str,
    shape: tuple[int, ...] | None,
    *dtypes: torch.dtype,
) -> Tensor:
    require = partial(_require, prefix, key)
    require(key in state, "is missing")
    tensor = state[key]
    require(tensor.dtype in dtypes, f"has dtype {tensor.dtype}, expected {dtypes[0]}")
    if shape is not None:
        actual = list(tensor.shape)
        require(actual == list(shape), f"has shape {actual}, expected {list(shape)}")
    if tensor.is_floating_point():
        require(bool(tensor.isfinite().all()), "holds an infinity or a NaN")
    return tensor
