import numpy as np
import pytest
import torch

from fusedops.integrations.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from fusedops.integrations.flash_attn.bert_padding import (
    index_first_axis_residual,
    pad_input,
    unpad_input,
    unpad_input_for_concatenated_sequences,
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


@pytest.mark.parametrize(
    "window",
    [torch.tensor([2, 0]), tuple(torch.tensor([2, 0])), np.array([2, 0]), [2, 0]],
    ids=["tensor", "tensors", "numpy", "list"],
)
def test_numbers_may_be_tensors_or_numpy(backend, window):
    q, k, v = randn(3, 1, 6, 1, 16)
    options = {"softmax_scale": torch.tensor(0.5), "softcap": np.float32(4), "window_size": window}
    expected, _ = plain_attention(
        q[0], k[0], v[0], causal=False, window=(2, 0), scale=0.5, softcap=4.0
    )
    cu_seqlens, max_seqlen = ints([0, 6]), torch.tensor(6)
    for out in (
        flash_attn_func(q, k, v, **options)[0],
        flash_attn_varlen_func(
            q[0], k[0], v[0], cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, **options
        ),
        flash_attn_with_kvcache(q, k, v, cache_seqlens=np.int64(6), **options)[0],
    ):
        torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("stacked", ["qkv", "kv"])
@pytest.mark.parametrize("is_varlen", [False, True], ids=["batched", "varlen"])
def test_stacked_inputs_with_every_option_by_position(backend, stacked, is_varlen):
    slopes, cu_seqlens = randn(2).abs(), ints([0, 5, 10])
    options = 0.0, 0.2, True, torch.tensor([3, 1]), 5.0, slopes, True, True

    def ours(qkv):
        if is_varlen:
            qkv = qkv.flatten(0, 1)
        q, kv = qkv[..., 0, :, :], qkv[..., 1:, :, :]
        if stacked == "qkv" and is_varlen:
            out, lse, _ = flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, 5, *options)
        elif is_varlen:
            lengths = cu_seqlens, cu_seqlens, 5, 5
            out, lse, _ = flash_attn_varlen_kvpacked_func(q, kv, *lengths, *options)
        elif stacked == "qkv":
            out, lse, _ = flash_attn_qkvpacked_func(qkv, *options)
        else:
            out, lse, _ = flash_attn_kvpacked_func(q, kv, *options)
        assert lse.shape == ((2, 10) if is_varlen else (2, 2, 5))
        return out.reshape(2, 5, 2, 59)

    def plain(qkv):
        named = {"scale": 0.2, "causal": True, "window": (3, 0), "softcap": 5.0}
        rows = [plain_attention(*row.unbind(1), alibi_slopes=slopes, **named)[0] for row in qkv]
        return torch.stack(rows)

    # flash-attn's tests use head dimensions that are no multiple of 8.
    check_against_plain(ours, plain, randn(2, 5, 3, 2, 59, dtype=torch.float16), gradients=True)


def test_unpadding_and_padding_again():
    x, mask = randn(3, 4, 2).requires_grad_(), ints([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]])
    tokens, indices, cu_seqlens, max_seqlen, used = unpad_input(x, mask)
    torch.testing.assert_close(tokens, x[mask.bool()])
    torch.testing.assert_close((cu_seqlens, used), (ints([0, 2, 2, 5]), ints([2, 0, 3])))
    assert (indices.tolist(), max_seqlen) == ([1, 2, 8, 9, 10], 3)
    padded = pad_input(tokens, indices, 3, 4)
    torch.testing.assert_close(padded, x * mask[..., None])
    torch.testing.assert_close(torch.autograd.grad(padded, x, x)[0], padded)

    _, _, cu_seqlens, max_seqlen, used = unpad_input(x, mask.bool(), unused_mask=~mask.bool())
    assert (cu_seqlens.tolist(), max_seqlen, used.tolist()) == ([0, 4, 8, 12], 4, [2, 0, 3])
    with pytest.raises(ValueError, match=r"attention_mask has shape \[3, 3\]"):
        unpad_input(x, mask[:, :3])


def test_unpadding_rows_of_several_sequences():
    x = randn(2, 4, 3).requires_grad_()
    lengths = ints([[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, indices, cu_seqlens, max_seqlen = unpad_input_for_concatenated_sequences(x, lengths)
    assert indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (cu_seqlens.tolist(), max_seqlen) == ([0, 1, 3, 7], 4)
    rows, residual = index_first_axis_residual(x.flatten(0, 1), indices)
    torch.testing.assert_close(rows, tokens)
    (grad,) = torch.autograd.grad(rows.sum() + residual.sum(), x)
    assert grad[..., 0].tolist() == [[2, 2, 2, 1], [2, 2, 2, 2]]


def test_it_compiles_whole():
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_qkvpacked_func, fullgraph=True, backend="aot_eager")
    qkv, options = randn(2, 5, 3, 2, 16), {"softmax_scale": 0.3, "window_size": (2, 1)}
    torch.testing.assert_close(compiled(qkv, **options), flash_attn_qkvpacked_func(qkv, **options))


def test_what_is_not_supported_raises():
    x = randn(1, 2, 1, 16)
    with pytest.raises(NotImplementedError, match=r"dropout_p is 0\.1"):
        flash_attn_func(x, x, x, 0.1)
    with pytest.raises(ValueError, match="k_cache has 1 rows"):
        flash_attn_with_kvcache(randn(2, 1, 1, 16), x, x)
    with pytest.raises(ValueError, match="must all be given to append"):
        flash_attn_with_kvcache(x, x, x, k=x, v=x)
    with pytest.raises(ValueError, match=r"qkv has shape .*QKV=3"):
        flash_attn_qkvpacked_func(randn(1, 2, 2, 1, 16))
    with pytest.raises(ValueError, match="window_size is"):
        flash_attn_func(x, x, x, window_size=(1, 2, 3))
    with pytest.raises(ValueError, match="integers"):
        flash_attn_func(x, x, x, window_size=torch.tensor([2.5, 0]))
