"""The scheduler of the Hopper MLA kernel: it finds each Q tile, describes it and loads its Q.

A tile is 64 heads of one token, so all its rows see the same keys.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusedops.attention.configs import MIN_KEYS_PER_SPLIT
from fusedops.attention.kernels.common.operands import Operands, Sizes, Spec
from fusedops.attention.kernels.common.varlen import load_sequence, range_of_split, visible_keys
from fusedops.attention.kernels.forward.plan_items import item_at, rows_of_item
from fusedops.attention.kernels.forward.sm90_loads import copy_boxes
from fusedops.attention.kernels.forward.sm90_tiles import end_tiles, next_fields, store_tile
from fusedops.runtime.rings import NamedBarriers, Ring, acquire, barrier_of, buffer_of
from fusedops.runtime.tiles import load_clamped
from fusedops.runtime.wgmma import one_per_thread

_MIN_KEYS_PER_SPLIT = gl.constexpr(MIN_KEYS_PER_SPLIT)
_SEARCH_BLOCK = gl.constexpr(256)  # sequences


class MlaTile(NamedTuple):
    num_blocks: gl.tensor  # 0 tells the other partitions to stop
    seq_idx: gl.tensor
    first_key: gl.tensor  # a multiple of BLOCK_N
    end_key: gl.tensor
    out_row: gl.tensor  # of its first head
    is_partial: gl.tensor  # its results go to a plan's merge


_NUM_FIELDS = gl.constexpr(len(MlaTile._fields))


class Queries(NamedTuple):
    """The tile in work. Its description and its Q are released together."""

    tiles: Ring
    latent: Ring  # [1, 64, C]
    rope: Ring  # [1, 64, R]


@gluon.jit
def next_mla_tile(queries: Queries, count: gl.tensor) -> MlaTile:
    return MlaTile(*next_fields(queries.tiles, count, _NUM_FIELDS))


@gluon.jit
def count_blocks(first_key: gl.tensor, end_key: gl.tensor, spec: Spec) -> gl.tensor:
    """A tile that sees no key takes one block, wholly masked, and so needs no path of its own."""
    return gl.maximum(gl.cdiv(end_key - first_key, spec.BLOCK_N), 1)


@gluon.jit
def sequence_of(token: gl.tensor, operands: Operands, sizes: Sizes) -> gl.tensor:
    """It counts the sequences that end before the token. A bisection would wait for each load."""
    lanes = gl.arange(0, _SEARCH_BLOCK, one_per_thread(1))
    seq_idx = 0
    for first in range(1, sizes.batch + 1, _SEARCH_BLOCK):
        is_listed = first + lanes <= sizes.batch
        ends = load_clamped(operands.cu_seqlens_q, first + lanes, is_listed, 0, sizes.num_tokens)
        seq_idx += gl.sum((is_listed & (ends <= token)).to(gl.int32), 0)
    return seq_idx


@gluon.jit
def split_tile(row: gl.tensor, operands: Operands, sizes: Sizes, spec: Spec) -> MlaTile:
    """This program's KV split of the tile that starts at `row` of [Tq, Hq]."""
    token, split, splits = row // spec.GQA_GROUP, gl.program_id(1), gl.num_programs(1)
    seq = load_sequence(operands, sizes, sequence_of(token, operands, sizes))
    position = token - seq.q_start + seq.seqlen_k - seq.seqlen_q
    first, end = visible_keys(position, seq.seqlen_k, sizes, spec)
    first, end = range_of_split(first, end, split, splits, spec.BLOCK_N, _MIN_KEYS_PER_SPLIT)
    return MlaTile(count_blocks(first, end, spec), seq.idx, first, end, row * splits + split, 0)


@gluon.jit
def publish(
    tile: MlaTile, row: gl.tensor, count: gl.tensor, queries: Queries, descriptors: gl.tuple,
    free: NamedBarriers, spec: Spec,
) -> None:
    """Describe this program's tile number `count`, and load its Q from `row` of [Tq, Hq] on."""
    acquire(free, count)
    store_tile(buffer_of(queries.tiles, count), tile)
    mbarrier.arrive(barrier_of(queries.tiles, count), count=1)
    # To TMA a token is a page, and a head a slot.
    token, head = row // spec.GQA_GROUP, row % spec.GQA_GROUP
    for part in gl.static_range(2):
        ring = queries[1 + part]
        buffer, is_full = buffer_of(ring, count), barrier_of(ring, count)
        copy_boxes(buffer, is_full, descriptors[part], ((token, head),), 0, 0)


@gluon.jit
def schedule(
    queries: Queries, descriptors: gl.tuple, plan: gl.tuple, operands: Operands, sizes: Sizes,
    spec: Spec, free: NamedBarriers, PARTS: gl.constexpr,
) -> None:
    """Under a plan, PARTS programs share each worker's items, and take 64 rows each.

    Programs that read the same keys are neighbours in the grid. They run at the same time, so that
    one finds in L2 what the other has loaded.
    """
    count = gl.to_tensor(0)
    if len(plan) == 0:
        row = gl.program_id(0) * spec.BLOCK_M
        tile = split_tile(row, operands, sizes, spec)
        publish(tile, row, count, queries, descriptors, free, spec)
        count += 1
    else:
        workers, items, entries = plan
        worker, first_row = gl.program_id(0) // PARTS, gl.program_id(0) % PARTS * spec.BLOCK_M
        for index in range(gl.load(workers + worker), gl.load(workers + worker + 1)):
            item = item_at(items, index)
            if first_row < gl.load(item.num_entries) * spec.GQA_GROUP:
                head = rows_of_item(item, first_row, 0, entries, sizes, spec)[0]
                if head.mask:
                    row = head.tokens * spec.GQA_GROUP + head.heads
                    first, end = gl.load(item.first_key), gl.load(item.end_key)
                    end = gl.minimum(end, sizes.max_keys)
                    end = visible_keys(head.positions, end, sizes, spec)[1]
                    partial_row = gl.load(item.partial_row)
                    tile = MlaTile(
                        count_blocks(first, end, spec), gl.load(item.seq_idx), first, end,
                        gl.where(partial_row >= 0, partial_row + first_row, row),
                        (partial_row >= 0).to(gl.int32),
                    )
                    publish(tile, row, count, queries, descriptors, free, spec)
                    count += 1
    end_tiles(queries.tiles, free, count)
