"""The rule by which the other tests judge a kernel."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_accurate


def causal_attention(q, k, v):
    is_hidden = torch.ones(300, 300, dtype=torch.bool).triu(1)
    return (q @ k.mT / 8).masked_fill(is_hidden, -torch.inf).softmax(-1) @ v


def test_a_ten_percent_error_in_a_sequences_last_rows_is_caught():
    # Late rows average many values, so they are a tenth of the size of the first.
    qkv = torch.randn(3, 4, 300, 64).bfloat16()
    plain, exact = causal_attention(*qkv), causal_attention(*qkv.double())
    result = F.scaled_dot_product_attention(*qkv.float(), is_causal=True).bfloat16()
    assert_accurate(result, plain, exact)
    result[:, -44:] *= 1.1
    with pytest.raises(AssertionError, match="result, by"):
        assert_accurate(result, plain, exact)


def test_a_small_row_cannot_hide_behind_a_large_one():
    exact = torch.randn(9, 64, dtype=torch.float64)
    exact[0] *= 1000
    result = exact.bfloat16()
    result[-1] *= 1.1
    with pytest.raises(AssertionError, match="by row"):
        assert_accurate(result, exact.bfloat16(), exact)
