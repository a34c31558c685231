"""A hand-synchronised Hopper pipeline, right and with each of its waits broken."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

import gpusim
from tests.simulated.support import needs_hopper
from tests.support import randn

pytestmark = [pytest.mark.simulator, needs_hopper]

TILE, STAGES = gl.constexpr(64), gl.constexpr(2)
# Triton 3.8 renamed it.
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def load_tiles(x, tiles, is_full, is_free, num_tiles, FAULT: gl.constexpr):
    for tile in range(num_tiles):
        stage, lap = tile % STAGES, tile // STAGES
        if FAULT != "overwrites":
            mbarrier.wait(is_free.index(stage), 1 - lap % 2)
        mbarrier.expect(is_full.index(stage), x.block_type.nbytes + 16 * (FAULT == "miscounts"))
        load_tile(x, [0, tile * TILE], is_full.index(stage), tiles.index(stage))


@gluon.jit
def multiply_tiles(out, tiles, is_full, is_free, num_tiles, FAULT: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    acc = gl.zeros((TILE, TILE), gl.float32, layout)
    for tile in range(num_tiles):
        stage, lap = tile % STAGES, tile // STAGES
        if FAULT != "reads early":
            mbarrier.wait(is_full.index(stage), lap % 2)
        block = tiles.index(stage)
        pending = hopper.warpgroup_mma(block, block.permute((1, 0)), acc, is_async=True)
        if FAULT == "frees early":
            mbarrier.arrive(is_free.index(stage), count=1)
        acc = hopper.warpgroup_mma_wait(0, deps=(pending,))
        if FAULT != "frees early":
            mbarrier.arrive(is_free.index(stage), count=1)
    rows = gl.arange(0, TILE, gl.SliceLayout(1, layout))
    columns = gl.arange(0, TILE, gl.SliceLayout(0, layout))
    gl.store(out + rows[:, None] * TILE + columns[None, :], acc)


@gluon.jit
def gram_kernel(x, out, num_tiles, FAULT: gl.constexpr):
    """out = x @ x.T, with one warp that loads and four that multiply."""
    tiles = gl.allocate_shared_memory(x.dtype, [STAGES, TILE, TILE], x.layout)
    is_full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    is_free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(is_full.index(stage), count=1)
        mbarrier.init(is_free.index(stage), count=1)
    gl.warp_specialize(
        [
            (multiply_tiles, (out, tiles, is_full, is_free, num_tiles, FAULT)),
            (load_tiles, (x, tiles, is_full, is_free, num_tiles, FAULT)),
        ],
        [1],
        [24],
    )


def gram(x, fault=None):
    block = [TILE.value, TILE.value]
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.bfloat16)
    out = randn(*block)
    gram_kernel[(1,)](TensorDescriptor.from_tensor(x, block, layout), out, 7, fault)
    return out


@pytest.mark.parametrize("seed", range(3))
def test_the_pipeline_is_right_in_any_order(seed):
    x = randn(64, 400, dtype=torch.bfloat16)  # TMA pads the last tile with zeros
    with gpusim.interleaved(seed):
        torch.testing.assert_close(gram(x), x.float() @ x.float().T, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("overwrites", "shared memory race"),
        ("reads early", "shared memory race"),
        ("frees early", "shared memory race.*wgmma"),
        ("miscounts", "deadlock"),
    ],
)
def test_each_broken_wait_is_caught(fault, message):
    with pytest.raises(RuntimeError, match=message):
        gram(randn(64, 400, dtype=torch.bfloat16), fault)
