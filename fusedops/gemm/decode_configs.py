"""Which calls the decode GEMM takes, and its tile sizes."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fusedops.gemm.formats.base import PackedInput, PackedWeight
from fusedops.gemm.formats.int4 import FLOAT_SCALES, INTEGER_SCALES
from fusedops.gemm.formats.mxfp4 import MXFP4
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.formats.uint4 import UINT4, UINT4_FP32_SCALES
from fusedops.runtime.devices import KIB, DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp
from fusedops.runtime.tuning import Tunable

MAX_TOKENS = 16
NUM_WARPS = 8  # in a step, each takes a K block of its own
DENSE = "dense"  # the format of a 16-bit weight
DENSE_K_BLOCK = 64  # features, which take twice the bytes of a packed K block
_FORMATS = (INTEGER_SCALES, FLOAT_SCALES, UINT4, UINT4_FP32_SCALES, MXFP4)

AnyWeight = PackedWeight | Tensor


@dataclass(frozen=True)
class DecodeConfig:
    block_n: int
    num_stages: int


def takes_weight(facts: DeviceFacts, w: AnyWeight) -> bool:
    """Whether the card has `mma.sync` and `cp.async`, and the weight is in whole 16 bytes."""
    if not (facts.is_nvidia and facts.capability >= 80) or 0 in w.shape:
        return False
    if isinstance(w, PackedWeight):
        return w.format in _FORMATS and is_aligned(w.codes)
    return w.itemsize == 2 and w.shape[-1] % DENSE_K_BLOCK == 0 and is_aligned(w)


def takes_tokens(facts: DeviceFacts, x: Tensor, w: AnyWeight, *_: object) -> bool:
    return 0 < x.shape[:-1].numel() <= MAX_TOKENS and takes_weight(facts, w)


def takes_floats(facts: DeviceFacts, x: Tensor, w: AnyWeight, *_: object) -> bool:
    """For activations that are multiplied as they are."""
    return x.itemsize == 2 and takes_tokens(facts, x, w)


def takes_packed(facts: DeviceFacts, x: PackedInput, w: PackedWeight, *_: object) -> bool:
    return takes_tokens(facts, x.values, w) and is_aligned(x.values)


def is_aligned(tensor: Tensor) -> bool:
    """Whether Triton can tell that every row starts at a multiple of 16 bytes."""
    *strides, last = tensor.stride()
    return last == 1 and tensor.data_ptr() % 16 == 0 and not any(each % 16 for each in strides)


def bytes_of(w: AnyWeight) -> int:
    return w.nbytes if isinstance(w, Tensor) else w.codes.nbytes + w.group_scales.nbytes


def count_scale_words(w: AnyWeight) -> int:
    """How many words of scales a row needs for a K block."""
    if isinstance(w, Tensor):
        return 0
    if w.format in (INTEGER_SCALES, MXFP4):
        return 1
    return K_BLOCK // (w.group_size or K_BLOCK) * (2 if w.format == UINT4_FP32_SCALES else 1)


def choose_block_m(num_tokens: int) -> int:
    return 8 if num_tokens <= 8 else 16


def _fitted(block_n: int, k_blocks: int, scale_words: int, facts: DeviceFacts) -> DecodeConfig:
    # Two programs share an SM, so that the next one loads while this one multiplies.
    room = (facts.shared_bytes - KIB) // 2
    block_bytes = K_BLOCK // 2 + 4 * scale_words if scale_words else 2 * DENSE_K_BLOCK
    stages = room // (NUM_WARPS * block_n * block_bytes)
    return DecodeConfig(block_n, clamp(stages, 1, ceil_div(k_blocks, NUM_WARPS)))


def _rule(m: int, n: int, k_blocks: int, scale_words: int, facts: DeviceFacts) -> DecodeConfig:
    """Every program reads all of x, so a tile is wide unless it would spill or can't pipeline."""
    wide = _fitted(32, k_blocks, scale_words, facts)
    if (m == 16 and scale_words > 1) or (wide.num_stages == 1 and k_blocks > NUM_WARPS):
        return _fitted(16, k_blocks, scale_words, facts)
    return wide


def _alternatives(
    m: int, n: int, k_blocks: int, scale_words: int, facts: DeviceFacts
) -> Iterator[DecodeConfig]:
    narrow = _fitted(16, k_blocks, scale_words, facts)
    yield from (narrow, DecodeConfig(16, min(narrow.num_stages, 4)))


decode_config = Tunable("decode_gemm", _rule, _alternatives)


def count_k_blocks(w: AnyWeight) -> int:
    return w.shape[-1] // DENSE_K_BLOCK if isinstance(w, Tensor) else w.columns // K_BLOCK


def decode_config_for(num_tokens: int, w: AnyWeight, facts: DeviceFacts) -> DecodeConfig:
    sizes = choose_block_m(num_tokens), w.shape[-2], count_k_blocks(w), count_scale_words(w)
    return decode_config(*sizes, facts)
