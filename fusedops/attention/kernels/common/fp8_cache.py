"""Device code that feeds an fp8 KV cache to 16-bit tensor cores.

One instruction converts two fp8 values to fp16, and none converts them to bf16, so the GEMMs run in
fp16. Shared memory can transpose only 16-bit values for them, so decode also loads K and V as int16
pairs of features. Its head tiles' two parts are then the even features and the odd ones.
"""

import triton
import triton.language as tl

from fusedops.attention.kernels.common.operands import Spec


@triton.jit
def scale_to_fp16(q: tl.tuple) -> tl.tuple:
    """A head tile of bf16 as fp16, and each row's scale [BLOCK_M, 1].

    The scale is the power of two that brings the row's largest value just below 2 ** 15.
    """
    largest = tl.full((q[0].shape[0], 1), 2.0**-100, tl.float32)
    for i in tl.static_range(len(q)):
        largest = tl.maximum(tl.max(tl.abs(q[i].to(tl.float32)), axis=1)[:, None], largest)
    exponent_bits = largest.to(tl.int32, bitcast=True) & 0x7F800000
    scale = exponent_bits.to(tl.float32, bitcast=True) * 2.0**-14
    return [(part * (1.0 / scale)).to(tl.float16) for part in q], scale


@triton.jit
def even_and_odd(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def unpack_pairs(pairs: tl.tensor, spec: Spec) -> tl.tuple:
    """The even and the odd features of int16 pairs, in fp16."""
    if spec.FP8_PAIRS == "e5m2":  # which is the high byte of an fp16
        even = (pairs << 8).to(tl.float16, bitcast=True)
        odd = (pairs & -256).to(tl.float16, bitcast=True)
    elif spec.RUNS_PTX:
        even, odd = tl.inline_asm_elementwise(
            """{
            .reg .b32 sorted;
            .reg .b16 evens, odds;
            prmt.b32 sorted, $2, 0, 0x3120;
            mov.b32 {evens, odds}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, evens;
            cvt.rn.f16x2.e4m3x2 $1, odds;
            }""",
            "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2,
        )
    else:
        even = pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        odd = (pairs >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return even, odd
