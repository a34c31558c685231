"""Device code for multicast addresses, where the NVSwitch adds on a load and copies on a store.

Each instruction moves one 16-byte vector, as four words. Only the PTX can't be interpreted.
"""

import triton
import triton.language as tl

from fusedops.comm.kernels.rows import Spec

_GUARD = "{{ .reg .pred p; setp.ne.u32 p, ${}, 0; {} }}"
_LOAD = (
    "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    " @p multimem.ld_reduce.relaxed.sys.global.add.{} {{$0, $1, $2, $3}}, [$4];"
)
_LOAD_BF16, _LOAD_FP16, _LOAD_FP32 = (
    tl.constexpr(_GUARD.format(5, _LOAD.format(kind)))
    for kind in ("acc::f32.v4.bf16x2", "acc::f32.v4.f16x2", "v4.f32")
)
_STORE = tl.constexpr(
    _GUARD.format(6, "@p multimem.st.relaxed.sys.global.v4.f32 [$1], {$2, $3, $4, $5};")
)


@triton.jit
def from_words(words: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Four [rows, vectors] of uint32, as the [rows, columns] that they hold."""
    values = tl.interleave(tl.interleave(words[0], words[2]), tl.interleave(words[1], words[3]))
    if dtype != tl.float32:
        values = tl.interleave(values.to(tl.uint16), (values >> 16).to(tl.uint16))
    return values.to(dtype, bitcast=True)


@triton.jit
def _even_and_odd(values: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))


@triton.jit
def to_words(values: tl.tensor) -> tl.tuple:
    if values.dtype == tl.float32:
        words = values.to(tl.uint32, bitcast=True)
    else:
        low, high = _even_and_odd(values.to(tl.uint16, bitcast=True))
        words = low.to(tl.uint32) | (high.to(tl.uint32) << 16)
    even, odd = _even_and_odd(words)
    first, third = _even_and_odd(even)
    second, fourth = _even_and_odd(odd)
    return first, second, third, fourth


@triton.jit
def vectors_of(
    address: tl.tensor, rows: tl.tensor, end_row: tl.tensor, dtype: tl.constexpr, spec: Spec
) -> tl.tuple:
    """The address of each vector in a tile, and 1 where it is real."""
    ITEM: tl.constexpr = dtype.primitive_bitwidth // 8
    starts = tl.arange(0, spec.BLOCK_HIDDEN * ITEM // 16)[None, :] * 16
    is_real = (rows < end_row)[:, None] & (starts < spec.HIDDEN * ITEM)
    offsets = rows[:, None].to(tl.int64) * (spec.HIDDEN * ITEM) + starts
    return address + offsets, is_real.to(tl.int32)


@triton.jit
def load_sums(
    address: tl.tensor, rows: tl.tensor, end_row: tl.tensor, dtype: tl.constexpr, spec: Spec
) -> tl.tensor:
    ASM: tl.constexpr = (
        _LOAD_FP32 if dtype == tl.float32 else _LOAD_FP16 if dtype == tl.float16 else _LOAD_BF16
    )
    addresses, is_real = vectors_of(address, rows, end_row, dtype, spec)
    words = tl.inline_asm_elementwise(
        ASM, "=&r,=&r,=&r,=&r,l,r", [addresses, is_real],
        (tl.uint32, tl.uint32, tl.uint32, tl.uint32), is_pure=False, pack=1,
    )
    return from_words(words, dtype).to(tl.float32)


@triton.jit
def store_to_all(
    address: tl.tensor, rows: tl.tensor, end_row: tl.tensor, values: tl.tensor, spec: Spec
) -> None:
    addresses, is_real = vectors_of(address, rows, end_row, values.dtype, spec)
    first, second, third, fourth = to_words(values)
    tl.inline_asm_elementwise(
        _STORE, "=r,l,r,r,r,r,r", [addresses, first, second, third, fourth, is_real],
        tl.uint32, is_pure=False, pack=1,
    )


@triton.jit
def fence_aliases() -> None:
    """The same bytes are reached through a multicast address and an ordinary one."""
    tl.inline_asm_elementwise("fence.proxy.alias;", "=r", [], tl.int32, is_pure=False, pack=1)
