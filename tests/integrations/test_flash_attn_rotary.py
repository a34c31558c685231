"""`flash_attn.layers.rotary`, called as flash-attn's own tests and models call it."""

import pytest
import torch

from fusedops.integrations.flash_attn.layers.rotary import (
    RotaryEmbedding,
    apply_rotary_emb,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
    apply_rotary_emb_torch,
)
from tests.attention.plain import plain_rope
from tests.support import DEVICE, check_against_plain, ints, randn

OFFSETS = [5, 1]


def random_tables():
    angles = randn(12, 4)
    return angles.cos(), angles.sin()


def plain(x, tables, interleaved=False):
    """RoPE on x [2, 3, H, D], whose sequences start at OFFSETS."""
    positions = ints([offset + index for offset in OFFSETS for index in range(3)])
    return plain_rope(x.flatten(0, 1), positions, *tables, interleaved).view(x.shape)


def assert_rotates_in_place(rotate, expected_of, x):
    leaf, original = x.clone().requires_grad_(), x.clone().requires_grad_()
    out, expected, grad = rotate(leaf), expected_of(original), torch.randn_like(x)
    out.backward(grad)
    expected.backward(grad)
    torch.testing.assert_close((out, leaf, leaf.grad), (expected, expected, original.grad))


@pytest.mark.parametrize(("is_varlen", "inplace"), [(False, False), (True, True)])
def test_rotary_embedding_at_each_sequences_offset(backend, is_varlen, inplace):
    angles, positions = randn(12, 4), ints([5, 6, 7, 1, 2, 3])
    tables = angles.cos(), angles.sin()

    def ours(x):
        x = x.clone() if is_varlen else x.view(2, 3, 2, 16)
        offsets, cu_seqlens = ints([5, 1]), None
        if is_varlen:
            offsets, cu_seqlens = ints([5, 9, 1]), ints([0, 3, 3, 6])
        out = apply_rotary_emb(x, *tables, True, inplace, offsets, cu_seqlens, 3)
        assert (out is x) == inplace
        return out.view(6, 2, 16)

    def expected(x):
        return plain_rope(x, positions, *tables, True)

    check_against_plain(ours, expected, randn(6, 2, 16), gradients=True)


def test_in_place_on_a_leaf(backend):
    tables = random_tables()
    assert_rotates_in_place(
        lambda x: apply_rotary_emb(x, *tables, inplace=True, seqlen_offsets=ints(OFFSETS)),
        lambda x: plain(x, tables),
        randn(2, 3, 2, 16),
    )


def test_in_place_on_the_views_of_one_projection():
    tables, qk = random_tables(), randn(2, 2, 3, 2, 16).requires_grad_()
    projected = qk * 2
    ours = [apply_rotary_emb(x, *tables, False, True, ints(OFFSETS)) for x in projected.unbind()]
    expected = [plain(x, tables) for x in qk * 2]
    torch.testing.assert_close(projected, torch.stack(expected))
    grads = (torch.autograd.grad((q * k).sum() + q.sum(), qk) for q, k in (ours, expected))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    ("shape", "heads"), [((3, 2), [2, 2, 2]), ((6,), [4, 1, 1])], ids=["stacked", "gqa"]
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_qkv(backend, shape, heads, is_compiled):
    torch.compiler.reset()
    q_tables, k_tables, function = random_tables(), random_tables(), apply_rotary_emb_qkv_
    if is_compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")

    def expected_of(qkv):
        q, k, v = qkv.flatten(2, -2).split(heads, 2)
        return torch.cat([plain(q, q_tables, True), plain(k, k_tables, True), v], 2).view_as(qkv)

    num_heads_q = heads[0] if len(shape) == 1 else None
    assert_rotates_in_place(
        lambda qkv: function(qkv, *q_tables, *k_tables, True, ints(OFFSETS), num_heads_q),
        expected_of,
        randn(2, 3, *shape, 16),
    )


def test_kv(backend):
    tables = random_tables()
    assert_rotates_in_place(
        lambda kv: apply_rotary_emb_kv_(kv, *tables, seqlen_offsets=ints(OFFSETS)),
        lambda kv: torch.stack([plain(kv[:, :, 0], tables), kv[:, :, 1]], 2),
        randn(2, 3, 2, 2, 16),
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_pytorch_form(interleaved):
    tables, x = random_tables(), randn(2, 3, 2, 16)
    rows = [torch.stack([table[start : start + 3] for start in OFFSETS]) for table in tables]
    ours = apply_rotary_emb_torch(x, *rows, interleaved)
    torch.testing.assert_close(ours, plain(x, tables, interleaved))


def test_the_module_grows_its_tables_and_trains_after_inference():
    module, qkv = RotaryEmbedding(8, base=100), randn(2, 3, 3, 2, 16)
    angles = torch.outer(torch.arange(12.0), 100 ** -(torch.arange(4) / 4)).to(DEVICE)
    q, k, v = qkv.unbind(2)
    expected = torch.stack([*(plain(x, (angles.cos(), angles.sin())) for x in (q, k)), v], 2)
    with torch.inference_mode():
        module(qkv.clone())
        ours = module(q.clone(), qkv[:, :, 1:].clone(), ints(OFFSETS))
    torch.testing.assert_close(ours, (expected[:, :, 0], expected[:, :, 1:]))
    ours = module(qkv.clone().requires_grad_(), seqlen_offset=ints(OFFSETS), max_seqlen=8)
    torch.testing.assert_close(ours, expected)


def test_what_is_not_supported_raises():
    for num_heads_q in (None, 3, 6):
        with pytest.raises(ValueError, match=f"num_heads_q is {num_heads_q}"):
            apply_rotary_emb_qkv_(randn(1, 2, 6, 16), *random_tables(), num_heads_q=num_heads_q)
    with pytest.raises(NotImplementedError, match="xPos"):
        RotaryEmbedding(8, scale_base=512)
