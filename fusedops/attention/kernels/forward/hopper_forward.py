"""Attention forward for Hopper, in Gluon, after FlashAttention-3 (Shah et al., 2024).

The grid is persistent, with one program per SM. A program has three warp groups: a producer that
streams K and V into shared memory (hopper_producer.py), and two consumers that multiply
(hopper_consumer.py). Programs draw Q tiles from a counter, the heaviest first.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fusedops.attention.call import AttentionCall
from fusedops.attention.kernels.common.operands import Operands, Sizes, Spec, operands_of, spec_for
from fusedops.attention.kernels.common.varlen import count_tiles
from fusedops.attention.kernels.forward.hopper_consumer import consume
from fusedops.attention.kernels.forward.hopper_pipeline import (
    CONSUMER_ROWS,
    NUM_CONSUMERS,
    Pipeline,
    make_barriers,
    make_ring,
)
from fusedops.attention.kernels.forward.hopper_producer import produce
from fusedops.attention.tiling import choose_tiling
from fusedops.runtime.launch import device_facts, launch

# Per thread. The kernel starts with their mean, which is all that an SM has for twelve warps.
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = gl.constexpr(232), gl.constexpr(40)
_KV_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4))
_Q_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


@gluon.jit(do_not_specialize=[*Sizes._fields, "num_work"])
def attention_hopper_kernel(
    out: gl.tensor,  # [Tq, Hq, D]
    lse: gl.tensor,  # [Tq, Hq]
    k_desc: gl.base_value | None, v_desc: gl.base_value | None,  # [pages, Hkv, page_size, D]
    work_counter: gl.tensor, num_work: gl.tensor, operands: Operands, spec: Spec,
    batch: gl.tensor, num_tokens: gl.tensor, num_pages: gl.tensor, max_keys: gl.tensor,
    table_stride: gl.tensor, window_left: gl.tensor, window_right: gl.tensor,
    STAGES: gl.constexpr,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    dtype: gl.constexpr = out.dtype.element_ty
    q = gl.allocate_shared_memory(dtype, [NUM_CONSUMERS, CONSUMER_ROWS, spec.HEAD_DIM], _Q_LAYOUT)
    k = gl.allocate_shared_memory(dtype, [STAGES, 1, 1, spec.BLOCK_N, spec.HEAD_DIM], _KV_LAYOUT)
    v = gl.allocate_shared_memory(dtype, [STAGES, 1, 1, spec.BLOCK_N, spec.HEAD_DIM], _KV_LAYOUT)
    work_ids = gl.allocate_shared_memory(gl.int32, [2, 32], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    turns = make_barriers(NUM_CONSUMERS, 1)
    pipeline = Pipeline(make_ring(k), make_ring(v), make_ring(work_ids), turns)
    gl.warp_specialize(
        [
            (consume, (out, lse, pipeline, q.index(0), num_work, operands, sizes, spec, 0)),
            (consume, (out, lse, pipeline, q.index(1), num_work, operands, sizes, spec, 1)),
            (produce, (pipeline, k_desc, v_desc, work_counter, num_work, operands, sizes, spec)),
        ],
        [4, 4],  # the warps and the registers of all but the first
        [_CONSUMER_REGISTERS, _PRODUCER_REGISTERS],
    )


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    q, facts = call.q, device_facts(call.q)
    num_tokens, q_heads, _ = q.shape
    kv_heads = call.k.shape[-2]
    config, _ = choose_tiling(call, facts, may_warp_specialize=True)
    operands, sizes = operands_of(call)
    spec = spec_for(call, config)
    descriptors = (_descriptor(x, config.block_n) if spec.TMA else None for x in (call.k, call.v))
    num_rows = num_tokens * (q_heads // kv_heads)
    num_work = count_tiles(num_rows, call.batch, config.block_m) * kv_heads
    out, lse = q.new_empty(q.shape), q.new_empty(num_tokens, q_heads, dtype=torch.float32)
    launch(
        attention_hopper_kernel,
        (min(num_work, facts.num_sms),),
        out, lse, *descriptors, q.new_zeros(1, dtype=torch.int32), num_work, operands, spec, *sizes,
        STAGES=config.num_stages, num_warps=4,
        maxnreg=(2 * _CONSUMER_REGISTERS.value + _PRODUCER_REGISTERS.value) // 3,
    )
    return out, lse


def _descriptor(cache: Tensor, block_n: int) -> TensorDescriptor:
    """Packed keys count as one page."""
    by_head = (cache if cache.ndim == 4 else cache[None]).transpose(1, 2)
    return TensorDescriptor.from_tensor(by_head, [1, 1, block_n, cache.shape[-1]], _KV_LAYOUT.value)
