"""How the Hopper kernels copy Q, K and V into shared memory: by TMA, or by cp.async with a mask."""


from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fusedops.attention.kernels.common.kv_tiles import (
    KvView,
    clamp_page_ids,
    load_page_id,
    may_read,
)
from fusedops.attention.kernels.common.operands import Spec
from fusedops.attention.kernels.forward.sm90_tiles import lane_of
from fusedops.runtime.gluon_names import cp_async, reinterpret, tma_load, unchecked_descriptor
from fusedops.runtime.wgmma import one_per_thread, row_major_layout

BOX_WIDTH = gl.constexpr(64)  # features in one TMA copy, which fill a swizzled row
BOX_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4))
MMA_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
PIECE_ROWS = gl.constexpr(16)  # that one round of cp.async copies. No page has fewer.


def box_descriptor(cache: Tensor, box_keys: int) -> TensorDescriptor:
    """Of [pages, Hkv, page_size, D]. Packed keys count as one page."""
    *pages, slots, heads, head_dim = cache.shape
    *page_stride, slot_stride, head_stride, _ = cache.stride()
    return unchecked_descriptor(
        cache, [*(pages or [1]), heads, slots, head_dim],
        [*(page_stride or [slot_stride]), head_stride, slot_stride, 1],
        [1, 1, box_keys, BOX_WIDTH.value], BOX_LAYOUT.value,
    )


@gluon.jit
def column_of(
    buffer: gl.shared_memory_descriptor, COLUMN: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A tile lies in shared memory as columns of BOX_WIDTH features, one after another."""
    SHAPE: gl.constexpr = [buffer.shape[1] // BOX_WIDTH, buffer.shape[0], BOX_WIDTH]
    return reinterpret(buffer, SHAPE, MMA_LAYOUT).index(COLUMN)


@gluon.jit
def copy_rows(
    buffer: gl.shared_memory_descriptor, first_row: gl.tensor, starts: gl.tensor, mask: gl.tensor,
    spec: Spec,
) -> None:
    """Start to copy the heads at `starts` into a tile's rows by cp.async. Masked rows are zeros."""
    PIECES: gl.constexpr = buffer.shape[0] // PIECE_ROWS
    COLUMNS: gl.constexpr = buffer.shape[1] // BOX_WIDTH
    pieces = reinterpret(buffer, [COLUMNS * PIECES, PIECE_ROWS, BOX_WIDTH], MMA_LAYOUT)
    lanes = gl.arange(0, BOX_WIDTH, gl.SliceLayout(0, starts.type.layout.parent))[None, :]
    for column in gl.static_range(COLUMNS):
        offs_d = column * BOX_WIDTH + lanes
        piece = pieces.index(column * PIECES + first_row // PIECE_ROWS)
        cp_async(piece, starts[:, None] + offs_d, mask[:, None] & (offs_d < spec.HEAD_DIM))


@gluon.jit
def signal_copies(is_full: gl.shared_memory_descriptor) -> None:
    """Wait for this partition's cp.async, and hand what it wrote to wgmma.

    The proxy fence stands here, so that the consumers' loop needs none.
    """
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    mbarrier.arrive(is_full, count=1)


@gluon.jit
def load_pages(kv: KvView, start: gl.tensor, spec: Spec, BOX_KEYS: gl.constexpr) -> gl.tensor:
    """Lane i gets the page of a block's box i."""
    pages = gl.arange(0, 32, one_per_thread(1))  # unused if packed
    if spec.PAGE_SIZE != 0:
        keys = start + pages * BOX_KEYS
        mask = keys < gl.minimum(start + spec.BLOCK_N, kv.end)
        pages = load_page_id(kv, keys, mask, spec).to(gl.int32)
    return pages


@gluon.jit
def locate_boxes(
    pages: gl.tensor, start: gl.tensor, spec: Spec, BOX_KEYS: gl.constexpr
) -> gl.tuple:
    """The page and the first slot of each of a block's boxes. Packed keys are all in page 0."""
    places: gl.tuple = ()
    for box in gl.static_range(spec.BLOCK_N // BOX_KEYS):
        page, slot = 0, start + box * BOX_KEYS
        if spec.PAGE_SIZE != 0:
            page, slot = lane_of(pages, box), (slot.to(gl.uint32) % spec.PAGE_SIZE).to(gl.int32)
        places += ((page, slot),)
    return places


@gluon.jit
def copy_boxes(
    buffer: gl.shared_memory_descriptor, is_full: gl.shared_memory_descriptor,
    descriptor: gl.base_value, places: gl.tuple, head: gl.tensor, first_feature: gl.tensor,
) -> None:
    """Start to fill a tile by TMA. A page outside the tensor reads as zeros."""
    BOXES: gl.constexpr = len(places)
    COLUMNS: gl.constexpr = buffer.shape[1] // BOX_WIDTH
    SHAPE: gl.constexpr = [COLUMNS * BOXES, 1, 1, buffer.shape[0] // BOXES, BOX_WIDTH]
    boxes = reinterpret(buffer, SHAPE, BOX_LAYOUT)
    mbarrier.expect(is_full, COLUMNS * BOXES * descriptor.block_type.nbytes)
    for box in gl.static_range(BOXES):
        page, slot = places[box]
        for column in gl.static_range(COLUMNS):
            corner = [page, head, slot, first_feature + column * BOX_WIDTH]
            tma_load(descriptor, corner, is_full, boxes.index(column * BOXES + box))


@gluon.jit
def copy_with_mask(
    buffer: gl.shared_memory_descriptor, kv: KvView, pages: gl.tensor, start: gl.tensor, spec: Spec,
    BOX_KEYS: gl.constexpr, FIRST_FEATURE: gl.constexpr = 0,
) -> None:
    """Start to load a block of V by cp.async, with zeros for the keys that can't be read."""
    pointer, page_stride, slot_stride, _ = kv.v
    lanes = gl.arange(0, PIECE_ROWS, gl.SliceLayout(1, row_major_layout(BOX_WIDTH, 1)))
    for row in range(0, spec.BLOCK_N, PIECE_ROWS):
        keys = start + row + lanes
        if spec.PAGE_SIZE == 0:
            offsets = keys.to(gl.int64) * page_stride
        else:
            page = clamp_page_ids(lane_of(pages, row // BOX_KEYS), kv)
            slots = (keys.to(gl.uint32) % spec.PAGE_SIZE).to(gl.int64)
            offsets = page * page_stride + slots * slot_stride
        copy_rows(buffer, row, pointer + FIRST_FEATURE + offsets, may_read(kv, keys, spec), spec)
