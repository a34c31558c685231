"""One token of the gated delta rule. Each value of a state is read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.recurrent.call import DeltaCall, StatePool
from fusedops.recurrent.configs import decode_config
from fusedops.recurrent.kernels.delta.operands import (
    Inputs,
    Spec,
    exp,
    finite_g,
    inputs_of,
    key_head_of,
    norm_factor,
    spec_of,
    sum_of_squares,
)
from fusedops.recurrent.kernels.sequences import load_state_index
from fusedops.runtime.arguments import strided
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div, next_power_of_2
from fusedops.runtime.tiles import pdl_wait


@triton.jit
def _head_of(tensor: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    pointer, token_stride, head_stride = tensor
    return pointer + token * token_stride + head * head_stride


@triton.jit
def _load_features(start: tl.tensor, features: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(start + features, features < DIM, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["num_states"])
def delta_decode_kernel(
    inputs: Inputs, states: tl.tuple, state_indices: tl.tuple, out: tl.tensor,
    num_states: tl.tensor, scale: tl.tensor, spec: Spec,
    BLOCK_V: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    """A program takes BLOCK_V columns of one head's state. Neighbours take neighbouring columns."""
    pdl_wait(USE_PDL)
    PARTS: tl.constexpr = (spec.VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    token = (program // (PARTS * spec.HEADS)).to(tl.int64)
    head = (program // PARTS % spec.HEADS).to(tl.int64)
    keys, values = tl.arange(0, spec.PADDED_K), program % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)
    index, is_live = load_state_index(state_indices, token, num_states)

    key_head = key_head_of(head, spec)
    q = _load_features(_head_of(inputs.q, token, key_head), keys, spec.KEY_DIM)  # [PADDED_K]
    k = _load_features(_head_of(inputs.k, token, key_head), keys, spec.KEY_DIM)
    v = _load_features(_head_of(inputs.v, token, head), values, spec.VALUE_DIM)  # [BLOCK_V]
    beta = tl.load(_head_of(inputs.beta, token, head)).to(tl.float32)
    if spec.CHANNEL_DECAY:
        g = _load_features(_head_of(inputs.g, token, head), keys, spec.KEY_DIM)[:, None]
    else:
        g = tl.load(_head_of(inputs.g, token, head))

    # Loaded last, so that the compiler fits the vectors to its layout, and not it to theirs.
    pointer, state_stride, head_stride, key_stride, value_stride = states
    pointer += index * state_stride + head * head_stride
    rows, columns = keys[:, None].to(tl.int64), values[None, :].to(tl.int64)
    pointers = pointer + rows * key_stride + columns * value_stride
    mask = is_live & (keys < spec.KEY_DIM)[:, None] & (values < spec.VALUE_DIM)[None, :]
    state = tl.load(pointers, mask, other=0.0)  # [PADDED_K, BLOCK_V]

    q_norm = norm_factor(sum_of_squares(q, 0), spec) * scale
    k_norm = norm_factor(sum_of_squares(k, 0), spec)
    state *= exp(finite_g(g), spec)
    update = beta * (v - tl.sum(state * k[:, None], axis=0) * k_norm)  # [BLOCK_V]
    state += k[:, None] * (update * k_norm)[None, :]
    tl.store(pointers, state, mask)
    result = tl.where(is_live, tl.sum(state * q[:, None], axis=0) * q_norm, 0.0)
    start = out + (token * spec.HEADS + head) * spec.VALUE_DIM
    tl.store(start + values, result, values < spec.VALUE_DIM)


def gated_delta_rule_decode(call: DeltaCall, pool: StatePool) -> Tensor:
    v, spec = call.v, spec_of(call)
    num_tokens, heads, value_dim = v.shape
    out = v.new_empty(v.shape)
    config = decode_config(spec.PADDED_K.value, device_facts(v))
    block_v = min(config.block_v, next_power_of_2(value_dim))
    launch(
        delta_decode_kernel, (num_tokens * heads * ceil_div(value_dim, block_v),),
        inputs_of(call), strided(pool.states), strided(pool.state_indices), out,
        len(pool.states), call.query_scale, spec,
        BLOCK_V=block_v, num_warps=config.num_warps, **pdl_options(v, num_tokens),
    )
    return out
