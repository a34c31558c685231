"""Folders as users really have them, and folders that contradict themselves."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from fusedops import LLM
from fusedops.engine.llm import engine_of
from fusedops.integrations.transformers import from_quantized
from tests.checkpoints.loaders import (
    PROMPT,
    engine,
    in_transformers,
    logprobs_of,
    plug_in,
    plug_in_folder,
    quantize,
)
from tests.engine.makers import MAKERS, save_quantized
from tests.engine.tiny import (
    FAMILIES,
    HYBRIDS,
    add_byte_tokenizer,
    all_logprobs,
    edit_json,
    edit_tensors,
    save_tiny,
)
from tests.integrations.test_quantized import our_folder
from tests.support import slow_except

Q_BIAS, DOWN = "model.layers.0.self_attn.q_proj.bias", "model.layers.1.mlp.down_proj"


def assert_right(folder, model):
    for load in (engine, in_transformers):
        torch.testing.assert_close(load(folder), logprobs_of(model), rtol=0, atol=1e-4)


def assert_refused(folder, message, loaders=(engine, in_transformers)):
    for load in loaders:
        with pytest.raises(ValueError, match=message):
            load(folder)


def remove(folder, prefix):
    names = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: None for name in names if name.startswith(prefix)})


@pytest.mark.parametrize(
    ("settings", "tensor"),
    [({"num_hidden_layers": 1}, "model.layers.1."), ({"attention_bias": False}, Q_BIAS[:25])],
)
def test_a_tensor_that_the_config_leaves_out_is_refused(tmp_path, settings, tensor):
    ours = our_folder(tmp_path, num_hidden_layers=2, vocab_size=257)
    add_byte_tokenizer(floats := tmp_path / "float")
    for folder, loaders in ((floats, [quantize]), (ours, [in_transformers, plug_in])):
        edit_json(folder / "config.json", **settings)
        assert_refused(folder, f"no place for these tensors: {tensor}", [engine, *loaders])
    assert not (floats / "out").exists()


@pytest.mark.parametrize("module", [DOWN, "lm_head", "model.norm"])
def test_a_missing_module_is_refused(tmp_path, module):
    save_quantized(tmp_path, MAKERS["awq"], num_hidden_layers=2)
    remove(tmp_path, module)
    assert_refused(tmp_path, f"tensor {module}.weight is missing")


def test_tensors_that_change_nothing_are_passed_over(tmp_path):
    model = save_quantized(tmp_path, MAKERS["gptq"], attention_bias=False)
    names = "rotary_emb.inv_freq", "k_scale", "v_proj.v_scale", "o_proj.input_scale"
    names += "rotary_emb.original_inv_freq", "k_proj.output_scale"
    harmless = {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in names}
    edit_tensors(tmp_path, harmless | {Q_BIAS: torch.zeros(128)})
    assert_right(tmp_path, model)


def test_packed_zero_points_are_passed_over_only_if_they_are_zero(tmp_path):
    model, name = save_quantized(tmp_path, MAKERS["ct-int4"]), f"{DOWN}.weight_zero_point"
    name, eights = name.replace(".1.", ".0."), torch.full((16, 12), 0x88, dtype=torch.uint8)
    edit_tensors(tmp_path, {name: eights.view(torch.int32)})
    assert_right(tmp_path, model)
    edit_tensors(tmp_path, {name: torch.zeros(16, 3, dtype=torch.int32)})
    assert_refused(tmp_path, f"these tensors: {name}")


def test_only_a_real_draft_layer_is_passed_over(tmp_path):
    sizes = {"num_hidden_layers": 2, "moe_intermediate_size": 32}
    model = save_quantized(tmp_path, MAKERS["fp8"], "deepseek_v3", **sizes)
    edit_tensors(tmp_path, {"model.layers.2.input_layernorm.weight": torch.ones(128)})
    assert_refused(tmp_path, "these tensors: model.layers.2.input_layernorm")
    edit_tensors(tmp_path, {"model.layers.2.eh_proj.weight": torch.ones(4, 4)})
    assert_right(tmp_path, model)
    edit_json(tmp_path / "config.json", num_mtp_layers=None, num_nextn_predict_layers=0)
    assert_right(tmp_path, model)
    edit_tensors(tmp_path, {"model.layers.3.input_layernorm.weight": torch.ones(128)})
    assert_refused(tmp_path, r"these tensors: model.layers.3.input_layernorm.weight\.")


def test_a_quantized_head_wins_over_tying_and_has_8_bit_activations(tmp_path):
    maker = MAKERS["gptq"]
    model = save_quantized(tmp_path, maker, choose=lambda m, own: maker if m == "lm_head" else own)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_right(tmp_path, model)
    heads = (
        engine_of(LLM(tmp_path, quantization="w4a4")).model,
        from_quantized(tmp_path, act_bits=4),
    )
    assert [each.lm_head.act_bits for each in heads] == [8, 8]


@pytest.mark.parametrize("odd", ["0.w1", "2.w3", "3.w2"])
@pytest.mark.parametrize("other", ["gptq-asymmetric", None])
def test_the_odd_expert_is_named(tmp_path, odd, other):
    config = MAKERS["gptq"].config | {"dynamic": {".*": {"group_size": 32, "sym": False}}}
    save_quantized(
        tmp_path,
        MAKERS["gptq"]._replace(config=config),
        "mixtral",
        lambda module, usual: MAKERS.get(other) if module.endswith(odd) else usual,
    )
    assert_refused(tmp_path, rf"block_sparse_moe\.experts\.{odd} and the layer's other experts")


def test_gptqs_two_files_must_agree_on_its_version(tmp_path):
    maker = MAKERS["gptq-v2"]
    model = save_quantized(tmp_path, maker)
    (tmp_path / "quantize_config.json").write_text(json.dumps(maker.config))
    edit_json(
        tmp_path / "config.json", quantization_config=maker.config | {"checkpoint_format": ""}
    )
    assert_right(tmp_path, model)
    edit_json(tmp_path / "config.json", quantization_config=MAKERS["gptq-asymmetric"].config)
    assert_refused(tmp_path, "quantize_config.json has checkpoint_format 'gptq_v2'")


def test_an_index_may_not_point_outside_its_folder(tmp_path):
    save_quantized(folder := tmp_path / "model", MAKERS["awq"])
    (folder / "model.safetensors").rename(tmp_path / "model.safetensors")
    index = {"metadata": {}, "weight_map": {"lm_head.weight": "../model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(folder, "lists ../model.safetensors, expected a safetensors file in its folder")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_change_nothing(tmp_path, encoding):
    folder = our_folder(tmp_path, vocab_size=257, max_position_embeddings=64)
    add_byte_tokenizer(folder)
    edit_json(folder / "generation_config.json", max_new_tokens=3, do_sample=False)
    names = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(names, "one.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    def results():
        (reply,) = LLM(folder).chat([{"role": "user", "content": "hi"}])
        model = from_quantized(folder)
        assert (model.name_or_path, model.generation_config.max_new_tokens) == (str(folder), 3)
        return reply.prompt_token_ids, reply.outputs[0].token_ids, logprobs_of(model).tolist()

    clean, template = results(), folder / "chat_template.jinja"
    template.write_text(template.read_text("utf-8"), encoding)
    assert_refused(folder, "chat_template.jinja starts with a byte order mark", [plug_in])
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding)
    assert results() == clean


def test_quantize_writes_no_byte_order_mark(tmp_path):
    save_tiny(tmp_path, vocab_size=257, max_position_embeddings=16, num_hidden_layers=1)
    template = add_byte_tokenizer(tmp_path).chat_template
    (tmp_path / "chat_template.jinja").write_text(template, "utf-8-sig")
    quantize(tmp_path)
    assert (tmp_path / "out/chat_template.jinja").read_bytes() == template.encode()


@pytest.mark.parametrize(
    ("names", "scale"),
    [("{0}_scale", torch.tensor([64.0])), ("{0}_proj.{0}_scale", torch.tensor([64.0, 32.0]))],
    ids=["compressed-tensors", "modelopt-by-head"],
)
def test_an_fp8_cache_uses_the_checkpoints_scales(tmp_path, backend, names, scale):
    """Keys and values reach the thousands here, which an unscaled cache would cut to 448."""
    maker, attention = MAKERS["ct-fp8-dynamic"], "model.layers.0.self_attn"
    cache = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}
    maker = maker._replace(config=maker.config | {"kv_cache_scheme": cache})
    model = save_quantized(tmp_path, maker, attention_bias=False, hidden_size=32, vocab_size=32)
    stored = load_file(tmp_path / "model.safetensors")
    factors = {"q": 2**-12, "k": 2**12, "v": 2**12, "o": 2**-12}
    factors = {f"{attention}.{part}_proj.weight_scale": each for part, each in factors.items()}
    edit_tensors(tmp_path, {name: stored[name] * each for name, each in factors.items()})

    def error(**scales):
        edit_tensors(tmp_path, {f"{attention}.{names.format(k)}": x for k, x in scales.items()})
        llm = LLM(tmp_path, dtype="float32", quantization="w4a16", kv_cache_dtype="fp8")
        return (all_logprobs(llm, [PROMPT], 1)[0][1][0] - logprobs_of(model)).abs().max()

    with pytest.raises(ValueError, match=f"{attention}.k_scale is missing"):
        error()
    with pytest.raises(ValueError, match="v_scale holds a scale that is not positive"):
        error(k=scale, v=0 * scale)
    assert error(k=scale, v=scale) < error(k=scale / scale, v=scale / scale) / 8
    if backend == "reference":
        assert_right(tmp_path, model)


@pytest.mark.parametrize(
    "family",
    slow_except(
        sorted(FAMILIES.keys() - {"deepseek_v3", *HYBRIDS}), "gpt_oss", "granitemoe", "qwen2"
    ),
)
def test_the_plug_in_accounts_for_every_tensor(tmp_path, family):
    folder = our_folder(tmp_path, family, "apex4-mixed" if family == "qwen2" else "integer")
    stored = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    floats = [x for _, x in plug_in_folder(folder).float_tensors()]
    assert len(floats) == sum(not re.search(r"_proj\.", name) for name in stored)
    for name in [name for name in stored if "_proj." not in name or name.endswith("bias")][::3]:
        save_file({k: x for k, x in stored.items() if k != name}, folder / "model.safetensors")
        assert_refused(folder, f"{name} is missing", [plug_in_folder])


def test_a_folder_with_an_adapter_in_it_is_not_served_without_it(tmp_path):
    folder = our_folder(tmp_path)
    (folder / "adapter_config.json").write_text("{}")
    assert_refused(folder, "a PEFT or LoRA adapter is not supported", [engine, plug_in, quantize])
