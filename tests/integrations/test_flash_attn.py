import pytest
import torch

from fusedops.integrations.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tests.attention.plain import (
    packed_inputs,
    paged_inputs,
    plain_attention,
    plain_packed,
    plain_paged,
    plain_rope,
)
from tests.support import check_against_plain, ints, randn


def test_batched_with_positional_options_and_slopes_for_each_sequence(backend):
    slopes = randn(2, 4).abs()

    def plain(*tensors):
        options = {"causal": True, "scale": 0.2, "window": (3, 0), "softcap": 5.0}
        rows = zip(*tensors, slopes, strict=True)
        return torch.stack([plain_attention(*x, alibi_slopes=s, **options)[0] for *x, s in rows])

    check_against_plain(
        lambda *x: flash_attn_func(*x, 0.0, 0.2, True, (3, -1), 5.0, slopes),
        plain, randn(2, 5, 4, 16), randn(2, 9, 2, 16), randn(2, 9, 2, 16), gradients=True,
    )  # fmt: skip


def test_lse_has_flash_attentions_layout_and_its_infinity():
    q, k = randn(2, 3, 4, 16), randn(2, 2, 4, 16)
    _, lse, probabilities = flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert (lse.shape, probabilities) == ((2, 4, 3), None)
    assert lse[..., 0].isposinf().all()
    torch.testing.assert_close(
        lse[1, :, 1:], plain_attention(q[1], k[1], k[1], causal=True)[1][1:].T
    )


def test_varlen_packed_and_paged(backend):
    inputs = packed_inputs([(3, 8), (6, 6)])
    out, lse, _ = flash_attn_varlen_func(*inputs, 6, 8, return_attn_probs=True)
    torch.testing.assert_close((out, lse.T), plain_packed(*inputs, causal=False))
    q, k, v, table, starts, _ = inputs = paged_inputs([(3, 20), (6, 6)])
    out = flash_attn_varlen_func(
        q, k, v, starts, ints([0, 20, 26]), 6, 20, causal=True, block_table=table
    )
    torch.testing.assert_close(out, plain_paged(*inputs, causal=True)[0])


@pytest.mark.parametrize("layout", ["rows", "batch-index", "left-padded", "paged"])
@pytest.mark.parametrize("causal", [True, False])
def test_kvcache_appends_rotates_and_attends(backend, layout, causal):
    q, (k, v), caches = randn(2, 3, 4, 16), randn(2, 2, 3, 2, 16), randn(2, 3, 12, 2, 16)
    lengths, rows, pads, angles = [7, 2], [0, 1], [0, 0], randn(12, 4)
    expected, passed, options = caches.clone(), caches, {}
    if layout == "batch-index":
        options["cache_batch_idx"] = ints(rows := [2, 0])
    elif layout == "left-padded":
        options["cache_leftpad"] = ints(pads := [5, 1])
    elif layout == "paged":
        passed, options["block_table"] = caches.view(2, 9, 4, 2, 16), ints([[0, 1, 2], [3, 4, 5]])
    tables = angles.cos(), angles.sin()
    out = flash_attn_with_kvcache(
        q, *passed, k, v, *tables, ints(lengths), causal=causal, **options
    )

    for index, (length, row, pad) in enumerate(zip(lengths, rows, pads, strict=True)):
        positions = ints(range(length, length + 3))
        expected[0, row, positions] = plain_rope(k[index], positions, *tables, True)
        expected[1, row, positions] = v[index]
        query = plain_rope(q[index], positions if causal else positions[[0, 0, 0]], *tables, True)
        keys = expected[:, row, pad : length + 3]
        torch.testing.assert_close(out[index], plain_attention(query, *keys, causal=causal)[0])
    torch.testing.assert_close(caches, expected)


@pytest.mark.parametrize("length", [None, 5])
def test_kvcache_without_new_keys(backend, length):
    q, caches = randn(1, 1, 2, 16), randn(2, 1, 300, 2, 16)
    out, lse = flash_attn_with_kvcache(q, *caches, cache_seqlens=length, return_softmax_lse=True)
    expected = plain_attention(q[0], *caches[:, 0, :length], causal=False)
    torch.testing.assert_close((out[0], lse[0].T), expected)


def test_what_is_not_supported_raises():
    x = randn(1, 2, 1, 16)
    with pytest.raises(NotImplementedError, match=r"dropout_p is 0\.1"):
        flash_attn_func(x, x, x, 0.1)
    with pytest.raises(ValueError, match="k_cache has 1 rows"):
        flash_attn_with_kvcache(randn(2, 1, 1, 16), x, x)
    with pytest.raises(ValueError, match="must all be given to append"):
        flash_attn_with_kvcache(x, x, x, k=x, v=x)
