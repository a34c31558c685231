"""How backward shares out its work, in one pass and in deterministic mode."""

import heapq

import pytest
import torch

from fusedops import packed_attention
from fusedops.devtools.inputs import Inputs
from fusedops.integrations.flash_attn import flash_attn_func
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.launch import send_meta_launches_to
from tests.attention.plain import packed_inputs
from tests.attention.test_packed import check
from tests.support import counted, slow_except


def backward_launches(attend, *leaves):
    out = attend(*(x.requires_grad_() for x in leaves))
    with counted() as launches:
        out.backward(out.detach())
    return launches


@pytest.mark.parametrize(
    "options", slow_except([{}, {"window": (150, 0)}, {"causal": False}], {}), ids=str
)
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_many_query_heads_on_one_kv_head(kernels, request, is_deterministic, options):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    check(packed_inputs([(190, 260), (3, 3)], (12, 1), (16, 16), torch.bfloat16, 2), **options)


def test_keys_that_pad_a_tile_stay_out_of_dq_when_every_score_is_very_low(kernels):
    q, k, v, *starts = packed_inputs([(130, 5)], (1, 1), (16, 16), torch.bfloat16)
    check((q / 8 + 8, k / 8 - 8, v, *starts), causal=False)


@pytest.mark.parametrize(("deterministic", "gemms"), [(False, 5), (True, 7)])
@pytest.mark.parametrize("head_dim", [64, 192])
def test_it_takes_five_gemms_or_seven_and_pads_none(kernels, head_dim, deterministic, gemms):
    launches = backward_launches(
        lambda *x: flash_attn_func(*x, deterministic=deterministic),
        *torch.randn(3, 1, 128, 1, head_dim, dtype=torch.bfloat16),
    )
    assert sum(launch.total.flops for launch in launches) == gemms * 2 * 128 * 128 * head_dim


class Grids:
    """A `LaunchSink` that keeps each kernel's arguments by name."""

    def __init__(self):
        self.facts, self.launches = KNOWN_DEVICES["sm_90"], {}

    def take(self, kernel, grid, args, options):
        self.launches[kernel.__name__] = dict(zip(kernel.arg_names, args, strict=False))


def program_costs(tokens, gqa_group, kv_heads, block_m, block_n, num_splits):
    """The steps of each program that has work under a causal mask, in the grid's order."""
    for first_key in range(0, tokens, block_n):
        steps = (tokens - first_key) * gqa_group // block_m
        per_split = -(-steps // num_splits)
        for _ in range(kv_heads):
            yield from (min(per_split, steps - done) for done in range(0, steps, per_split))


def test_the_model_of_the_programs_costs_is_what_the_interpreter_counts(kernels):
    *qkv, starts, _ = (x.cpu() for x in packed_inputs([(256, 256)], (8, 1), (16, 16), torch.half))
    _delta, key_grad = backward_launches(lambda *x: packed_attention(*x, starts, causal=True), *qkv)
    steps = [work.flops / (5 * 2 * 64 * 128 * 16) for work in key_grad.programs.values()]
    assert [count for count in steps if count] == list(program_costs(256, 8, 1, 64, 128, 4))


@pytest.mark.parametrize("kv_heads", [8, 4, 1])
@pytest.mark.parametrize("q_heads", [32, 8])
def test_one_sequence_keeps_nine_in_ten_sms_busy(kernels, q_heads, kv_heads):
    make, grids = Inputs("meta"), Grids()
    leaves = [make.normal(4096, n, 128).requires_grad_() for n in (q_heads, kv_heads, kv_heads)]
    with send_meta_launches_to(grids):
        out = packed_attention(*leaves, make.boundaries([4096]), causal=True)
        out.backward(out.detach())
    arguments = grids.launches["attention_key_grad_kernel"]
    tile = arguments["spec"].BLOCK_M.value, arguments["spec"].BLOCK_N.value
    costs = list(program_costs(4096, q_heads // kv_heads, kv_heads, *tile, arguments["num_splits"]))
    ends = [0] * grids.facts.num_sms
    for cost in costs:  # one program fits on an SM, and the first free SM takes the next
        heapq.heapreplace(ends, ends[0] + cost)
    assert sum(costs) >= 0.9 * len(ends) * max(ends)
