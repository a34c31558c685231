"""A request whose logits are NaN or infinite fails with the cause, and the others go on."""

import pytest
import torch
from safetensors.torch import load_file

from fusedops import LLM
from tests.engine.test_scheduling import as_on_a_gpu, assert_bookkeeping_is_exact
from tests.engine.tiny import VOCAB, edit_tensors, greedy, save_tiny, tokens_of

BAD = 95


def edit_tensor(folder, name, change):
    tensor = load_file(folder / "model.safetensors")[name].clone()
    change(tensor)
    edit_tensors(folder, {name: tensor})


def spoil_token(folder, token):
    """Put one NaN in a token's embedding, so that only the requests that read it fail."""
    edit_tensor(folder, "model.embed_tokens.weight", lambda w: w[token, 0].fill_(torch.nan))


def test_an_fp16_overflow_is_named(tmp_path, backend):
    save_tiny(tmp_path)
    edit_tensor(tmp_path, "model.layers.0.mlp.down_proj.weight", lambda w: w.mul_(3e4))
    with pytest.warns(RuntimeWarning, match="request 0 failed: .* float16 overflowed"):
        (result,) = LLM(tmp_path, dtype="float16").generate([[1, 2]], greedy(3, logprobs=1))
    output = result.outputs[0]
    assert (output.finish_reason, output.token_ids, output.logprobs) == ("error", [], [])
    assert "use dtype bfloat16" in output.error


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_other_requests_go_on_even_if_they_share_its_prefix(tmp_path, family):
    save_tiny(tmp_path, family)
    prefix = list(range(9))
    sound = [[*prefix, 1], [7, 8]]
    expected = tokens_of(LLM(tmp_path).generate(sound, greedy(3)))
    bad = max(set(range(VOCAB)).difference(*expected))
    prompts = [[*prefix, bad], *sound, [*prefix, bad, 2]]
    spoil_token(tmp_path, bad)
    for llm in (LLM(tmp_path, page_size=4), as_on_a_gpu(LLM(tmp_path, page_size=4))):
        with pytest.warns(RuntimeWarning, match="request 0 and 1 more failed: .* not finite"):
            results = llm.generate(prompts, greedy(3))
        assert tokens_of(results) == [[], *expected, []]
        assert tokens_of(llm.generate(sound, greedy(3))) == expected
        assert_bookkeeping_is_exact(llm)


def test_other_requests_go_on_through_the_kernels(tmp_path, kernels):
    save_tiny(tmp_path)
    spoil_token(tmp_path, BAD)
    llm = LLM(tmp_path)
    llm.add_request("bad", [1, BAD], greedy(1))
    llm.add_request("good", [1, 2], greedy(1))
    reasons = {result.request_id: result.outputs[0].finish_reason for result in llm.step()}
    assert (reasons, llm.has_unfinished_requests()) == ({"bad": "error", "good": "length"}, False)


@pytest.mark.parametrize(
    ("module", "quantization"), [("block_sparse_moe.gate", None), ("self_attn.o_proj", "w4a4")]
)
def test_a_nan_that_would_never_reach_the_logits_is_refused(tmp_path, module, quantization):
    save_tiny(tmp_path, "mixtral")
    edit_tensor(tmp_path, f"model.layers.1.{module}.weight", lambda w: w[0, 0].fill_(torch.nan))
    with pytest.raises(ValueError, match=rf"model\.layers\.1\.{module} .*an infinity or a NaN"):
        LLM(tmp_path, quantization=quantization)
