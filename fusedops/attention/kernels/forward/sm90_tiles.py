"""How the Hopper kernel's scheduler finds a Q tile, with a plan or without, and describes it.

The description goes through shared memory, so the other partitions never search or read an index.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusedops.attention.kernels.common.operands import Operands, Rows, Sizes, Spec, flat_rows
from fusedops.attention.kernels.common.varlen import (
    Sequence,
    block_ranges,
    describe_rows,
    first_tile_of,
    keys_of_tile,
    load_sequence,
    tile_and_head,
    visible_keys,
)
from fusedops.attention.kernels.forward.online_softmax import load_sinks
from fusedops.attention.kernels.forward.plan_items import rows_of_item
from fusedops.attention.schedule import Item
from fusedops.runtime.rings import (
    NamedBarriers,
    Ring,
    acquire,
    barrier_of,
    buffer_of,
    make_ring,
    wait_until_full,
)
from fusedops.runtime.tiles import load_clamped
from fusedops.runtime.wgmma import one_per_thread

GROUP_ROWS = gl.constexpr(64)  # of one consumer warp group, which is wgmma's M
PLAIN_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Tile(NamedTuple):
    """One Q tile of one KV head. Its keys are counted from `origin`, where its block 0 starts."""

    num_blocks: gl.tensor  # 0 tells the other partitions to stop
    first_full: gl.tensor  # the blocks in [first_full, end_full) need no mask
    end_full: gl.tensor
    is_partial: gl.tensor  # its results go to a plan's merge
    kv_head: gl.tensor
    seq_idx: gl.tensor
    k_start: gl.tensor
    origin: gl.tensor
    first_readable: gl.tensor  # the keys outside this range may be NaN, or in no page
    end_readable: gl.tensor


class TileRows(NamedTuple):
    """What a consumer needs to know of each of its rows."""

    out_rows: gl.tensor  # where its results go, or -1 if it only pads the tile
    first_key: gl.tensor
    end_key: gl.tensor
    sinks: gl.tensor  # the bits of an fp32


class Found(NamedTuple):
    tile: Tile
    source: gl.tuple  # the `Sequence` and the tile's first row in it, or the plan's `Item`
    end_key: gl.tensor


NUM_TILE_FIELDS, NUM_ROW_FIELDS = (gl.constexpr(len(each._fields)) for each in (Tile, TileRows))


@gluon.jit
def lane_of(values: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """One lane's value. After a reduction the compiler keeps it in a uniform register."""
    return gl.sum(gl.where(gl.arange(0, 32, values.type.layout) == lane, values, 0), 0)


@gluon.jit
def make_tile(
    seq: Sequence, kv_head: gl.tensor, keys: gl.tuple, is_partial: gl.tensor,
    KEY_ALIGNMENT: gl.constexpr, spec: Spec,
) -> Tile:
    """`keys` is what `keys_of_tile` returns."""
    origin = keys[0] // KEY_ALIGNMENT * KEY_ALIGNMENT
    first, end, first_unmasked, end_unmasked = [gl.maximum(key - origin, 0) for key in keys]
    _, first_full, end_full, num_blocks = block_ranges(
        first, end, first_unmasked, end_unmasked, spec.BLOCK_N, spec.SLIDING_WINDOW
    )
    # Past a shared prefix lie the keys of just one of the tile's sequences.
    end_readable = gl.where((is_partial != 0) | (first >= end), end, seq.seqlen_k - origin)
    # A tile that sees no key takes one block, wholly masked, and so needs no path of its own.
    return Tile(
        gl.maximum(num_blocks, 1), first_full, end_full, is_partial, kv_head, seq.idx, seq.k_start,
        origin, first, end_readable,
    )


@gluon.jit
def search_tile(
    work_id: gl.tensor, num_work: gl.tensor, operands: Operands, sizes: Sizes,
    KEY_ALIGNMENT: gl.constexpr, spec: Spec,
) -> Found:
    """As `find_query_tile`, but by bisection, which takes few registers."""
    tile, kv_head = tile_and_head(work_id, num_work, spec)
    seq_idx, end_seq, first_tile = 0, sizes.batch + 1, 0
    while end_seq - seq_idx > 1:
        middle = (seq_idx + end_seq) // 2
        its_first_tile = first_tile_of(
            operands.cu_seqlens_q, middle, sizes.batch, sizes.num_tokens, spec.GQA_GROUP,
            spec.BLOCK_M,
        )
        if its_first_tile <= tile:
            seq_idx, first_tile = middle, its_first_tile
        else:
            end_seq = middle
    seq, first_row = load_sequence(operands, sizes, seq_idx), (tile - first_tile) * spec.BLOCK_M
    keys = keys_of_tile(seq, first_row, sizes, spec)
    described = make_tile(seq, kv_head, keys, gl.to_tensor(0), KEY_ALIGNMENT, spec)
    return Found(described, (seq, first_row), keys[1])


@gluon.jit
def planned_tile(
    item: Item, entries: gl.tensor, operands: Operands, sizes: Sizes, KEY_ALIGNMENT: gl.constexpr,
    spec: Spec,
) -> Found:
    offs_m = gl.arange(0, spec.BLOCK_M, one_per_thread(gl.num_warps()))
    rows, _ = rows_of_item(item, 0, offs_m, entries, sizes, spec)
    first_key, end_key = gl.load(item.first_key), gl.minimum(gl.load(item.end_key), sizes.max_keys)
    _, end_unmasked = visible_keys(gl.min(rows.positions, 0), end_key, sizes, spec)
    first_unmasked = first_key
    if spec.SLIDING_WINDOW:
        first_unmasked, _ = visible_keys(gl.max(rows.positions, 0), end_key, sizes, spec)
    seq_idx, zero = gl.load(item.seq_idx), gl.to_tensor(0)
    seqlen_k = load_clamped(operands.key_lengths, seq_idx, True, end_key, sizes.max_keys)
    tile = make_tile(
        Sequence(seq_idx, zero, zero, zero, seqlen_k), gl.load(item.kv_head),
        (first_key, end_key, first_unmasked, end_unmasked),
        (gl.load(item.partial_row) >= 0).to(gl.int32), KEY_ALIGNMENT, spec,
    )
    return Found(tile, item, end_key)


@gluon.jit
def rows_of(
    found: Found, offs_m: gl.tensor, entries: gl.tensor | None, sizes: Sizes, spec: Spec
) -> Rows:
    if entries is None:
        seq, first_row = found.source
        rows = describe_rows(seq, first_row + offs_m, found.tile.kv_head, spec)
    else:
        rows, _ = rows_of_item(found.source, 0, offs_m, entries, sizes, spec)
    return rows


@gluon.jit
def describe_tile_rows(
    found: Found, offs_m: gl.tensor, entries: gl.tensor | None, operands: Operands, sizes: Sizes,
    spec: Spec,
) -> TileRows:
    tile, rows = found.tile, rows_of(found, offs_m, entries, sizes, spec)
    out_rows = gl.where(rows.mask, flat_rows(rows, spec).to(gl.int32), -1)
    has_sink = tile.seq_idx < sizes.batch
    if entries is not None:
        item = found.source
        has_sink, partial_row = gl.load(item.has_sink) != 0, gl.load(item.partial_row)
        is_listed = offs_m < gl.load(item.num_entries) * spec.GQA_GROUP
        out_rows = gl.where((partial_row >= 0) & is_listed, partial_row + offs_m, out_rows)
    first_key, end_key = visible_keys(rows.positions, found.end_key, sizes, spec)
    sinks = out_rows  # unused
    if operands.sinks is not None:
        sinks = load_sinks(operands, rows, has_sink).to(gl.int32, bitcast=True)
    return TileRows(out_rows, first_key - tile.origin, end_key - tile.origin, sinks)


@gluon.jit
def make_tile_ring(STAGES: gl.constexpr) -> Ring:
    return make_ring(gl.allocate_shared_memory(gl.int32, [STAGES, 32], PLAIN_LAYOUT), STAGES)


@gluon.jit
def store_tile(buffer: gl.shared_memory_descriptor, tile: gl.tuple) -> None:
    """Each lane holds one field."""
    lanes = gl.arange(0, 32, one_per_thread(gl.num_warps()))
    fields = lanes
    for i in gl.static_range(len(tile)):
        fields = gl.where(lanes == i, tile[i], fields)
    buffer.store(fields)


@gluon.jit
def end_tiles(tiles: Ring, free: NamedBarriers, count: gl.tensor) -> None:
    """Publish a tile of no blocks, and leave no barrier half reached."""
    acquire(free, count)
    buffer_of(tiles, count).store(gl.zeros([32], gl.int32, one_per_thread(gl.num_warps())))
    mbarrier.arrive(barrier_of(tiles, count), count=1)
    for later in gl.static_range(1, free.COUNT):
        acquire(free, count + later)


@gluon.jit
def next_fields(tiles: Ring, count: gl.tensor, FIELDS: gl.constexpr) -> gl.tuple:
    """Wait for the program's tile number `count`, and read what `store_tile` wrote."""
    wait_until_full(tiles, count)
    fields = buffer_of(tiles, count).load(one_per_thread(gl.num_warps()))
    values: gl.tuple = ()
    for i in gl.static_range(FIELDS):
        values += (lane_of(fields, i),)
    return values


@gluon.jit
def next_tile(tiles: Ring, count: gl.tensor) -> Tile:
    return Tile(*next_fields(tiles, count, NUM_TILE_FIELDS))
