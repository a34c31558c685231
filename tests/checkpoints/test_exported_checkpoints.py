"""Whole folders, config and all, as other tools' own exporters write them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from fusedops import LLM
from tests.engine.tiny import add_byte_tokenizer, all_logprobs, save_tiny

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 288}
PROMPT = [5, 9, 30, 2, 17]


def assert_runs_like(folder, logits, **options):
    """The tools round their scales as they export, so the match is close and not exact."""
    ((_, logprobs),) = all_logprobs(LLM(folder, dtype="float32", **options), [PROMPT], 1)
    torch.testing.assert_close(logprobs[0], logits[0, -1].log_softmax(-1), rtol=0, atol=0.05)


@pytest.mark.parametrize(("format", "symmetric"), [("auto_gptq", True), ("auto_awq", False)])
def test_autoround(tmp_path, format, symmetric):
    auto_round = pytest.importorskip("auto_round")
    model, tokenizer = save_tiny(tmp_path, "qwen3", **SIZES), add_byte_tokenizer(tmp_path)
    tool = auto_round.AutoRound(
        model, tokenizer, group_size=32, sym=symmetric, iters=0, disable_opt_rtn=True, amp=False
    )
    rounded, _ = tool.quantize()
    logits = rounded.float()(torch.tensor([PROMPT])).logits
    tool.save_quantized(str(tmp_path / "out"), format=format)
    (config,) = (tmp_path / "out").rglob("config.json")
    assert_runs_like(config.parent, logits)


def test_modelopt(tmp_path):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    save_tiny(tmp_path / "float", "qwen3", **SIZES)
    model, tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "float"), torch.tensor([PROMPT])
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda each: each(tokens))
    export_hf_checkpoint(model, export_dir=tmp_path / "out")
    weight = LLM(tmp_path / "out")._engine.model.layers[0].mlp.down_proj.weight
    theirs = model.model.layers[0].mlp.down_proj
    expected = NVFP4QTensor(weight.shape, torch.float32, theirs.weight.data).dequantize(
        scale=theirs.weight_scale, double_scale=theirs.weight_scale_2, block_sizes={-1: 16}
    )
    assert (torch.equal(weight.dequantize().cpu(), expected), weight.act_bits) == (True, 4)
