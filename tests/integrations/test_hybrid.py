"""Patched hybrid models run their linear attention and convolutions on the recurrent ops."""

import copy
import pickle

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import fusedops
from tests.integrations.pairs import CLOSE, tokens, with_gradients
from tests.integrations.test_packing import offsets, positions
from tests.integrations.tiny_families import tiny_model
from tests.support import DEVICE, counted, ints

LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
GROUPED = LAYERS | {"linear_num_key_heads": 2, "linear_value_head_dim": 8}
FAMILIES = {
    "qwen3_5_text": GROUPED,
    "qwen3_5_moe_text": GROUPED,
    "qwen3_5": {"text_config": GROUPED, "auto_class": transformers.AutoModelForImageTextToText},
    "qwen3_next": GROUPED,
    "olmo_hybrid": GROUPED,
    "kimi_linear": LAYERS,
    "lfm2": {"num_hidden_layers": 2, "conv_bias": True},
}
every_family = pytest.mark.parametrize("family", FAMILIES)
ROWS = [[5, 7], [3, 8, 1]]
PACKED = {"position_ids": torch.cat([positions(*row) for row in ROWS])}
CU_SEQLENS = offsets(0, 5, 12, 15, 23, 24, 24)


def pair(family="qwen3_5_text", **options):
    plain = tiny_model(family, **copy.deepcopy(FAMILIES[family])).to(DEVICE)
    report = fusedops.patch(patched := copy.deepcopy(plain), **options)
    assert ("recurrent" in report.replaced.values()) == options.get("recurrent", True)
    return patched, plain


def each_alone(model, ids):
    texts = ids.view(1, -1).split([length for row in ROWS for length in row], 1)
    logits = [model(input_ids=text, use_cache=False).logits for text in texts]
    return torch.cat(logits, 1).view(*ids.shape, -1)


def assert_keeps_texts_apart(patched, plain, *packings):
    ids = tokens(2, 12)
    expected = with_gradients(plain, each_alone(plain, ids))
    for inputs in packings:
        ours = with_gradients(patched, patched(input_ids=ids, **inputs).logits)
        torch.testing.assert_close(ours, expected, **CLOSE)


@every_family
def test_each_packed_text_gets_its_own_logits_and_gradients(family):
    with fusedops.backend("reference"):
        assert_keeps_texts_apart(*pair(family), PACKED, CU_SEQLENS | {"use_cache": False})


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", pytest.param("kimi_linear", marks=pytest.mark.slow)]
)
def test_packed_texts_through_the_kernels(family, kernels):
    with counted() as launches:
        assert_keeps_texts_apart(
            *pair(family, attention=False, norms=False, mlp=False, experts=False),
            PACKED | {"use_cache": False},
        )
    assert launches


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@every_family
def test_generate_with_left_padding(family, cache):
    ids, mask = tokens(2, 6), ints([[0] * 4 + [1] * 2, [1] * 6])
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    with fusedops.backend("reference"):
        ours, theirs = (
            model.generate(input_ids=ids, attention_mask=mask, **options).logits
            for model in pair(family)
        )
    torch.testing.assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_5_text", {"num_beams": 2}), ("lfm2", {"prompt_lookup_num_tokens": 2})],
)
def test_generate_that_reorders_or_rolls_back_the_cache(family, options):
    ids = tokens(1, 3).repeat(1, 2)
    ours, theirs = (model.generate(ids, max_new_tokens=6, **options) for model in pair(family))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("has_gradients", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_prompt_in_pieces_continues_the_caches_state(has_gradients, backend):
    (patched, plain), ids = pair(attention=False), tokens(2, 9)
    cache = transformers.DynamicCache(config=patched.config)
    with torch.set_grad_enabled(has_gradients):
        ours = [patched(x, past_key_values=cache).logits for x in ids.split([2, 1, 5, 1], 1)]
    torch.testing.assert_close(torch.cat(ours, 1), plain(ids).logits, **CLOSE)


def test_the_cache_is_left_with_the_state_of_each_rows_last_text():
    (patched, plain), ids = pair(), tokens(2, 12)
    with torch.no_grad():
        ours = patched(ids, **PACKED, use_cache=True).past_key_values.layers[0]
        for row, (*_, length) in enumerate(ROWS):
            theirs = plain(ids[row, None, -length:], use_cache=True).past_key_values.layers[0]
            found = ours.recurrent_states[0][row], ours.conv_states[0][row, :, 1:]
            expected = theirs.recurrent_states[0][0], theirs.conv_states[0][0, :, 1:]
            torch.testing.assert_close(found, expected, **CLOSE)


def test_padding_around_packed_texts():
    (patched, plain), ids = pair(), tokens(1, 12)
    mask, places = ints([[0, 0] + [1] * 8 + [0, 0]]), positions(1, 1, 3, 5, 1, 1)
    alone = torch.cat([plain(text).logits for text in ids[:, 2:10].split([3, 5], 1)], 1)
    torch.testing.assert_close(patched(ids, mask, places).logits[:, 2:10], alone, **CLOSE)


def test_packed_texts_with_images():
    patched, plain = pair("qwen3_5")
    config, ids = plain.config.vision_config, tokens(1, 12).clamp(max=100)
    ids[0, [1, 8]] = patched.config.image_token_id = plain.config.image_token_id = 127
    size = config.in_channels * config.temporal_patch_size * config.patch_size**2
    pixels, grid = torch.randn(2, 4, size, device=DEVICE), ints([[1, 2, 2]], torch.int64)
    alone = [
        plain(text, pixel_values=image, image_grid_thw=grid, mm_token_type_ids=(text == 127).int())
        for text, image in zip(ids.split([5, 7], 1), pixels, strict=True)
    ]
    images = {"pixel_values": pixels.flatten(0, 1), "image_grid_thw": grid.repeat(2, 1)}
    ours = patched(
        ids, **images, mm_token_type_ids=(ids == 127).int(), position_ids=positions(5, 7)
    )
    torch.testing.assert_close(ours.logits, torch.cat([x.logits for x in alone], 1), **CLOSE)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_gradient_checkpointing_recomputes_with_the_same_starts(family, is_reentrant):
    (patched, plain), ids = pair(family), tokens(2, 12)
    patched.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    logits = patched(ids, **PACKED).logits
    patched(ids, position_ids=positions(2, 10))  # another batch, before the first one's backward
    ours, theirs = with_gradients(patched, logits), with_gradients(plain, each_alone(plain, ids))
    torch.testing.assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear"])
def test_lora_on_every_projection(family):
    peft = pytest.importorskip("peft")
    names = ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "k_proj", "f_a_proj", "b_proj"]
    config = peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False)
    plain = peft.get_peft_model(pair(family)[1], config)
    fusedops.patch(patched := copy.deepcopy(plain))
    assert_keeps_texts_apart(patched, plain, PACKED)


def test_autocast_is_as_accurate_as_in_transformers():
    (patched, plain), ids = pair(), tokens(2, 12)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = patched(ids, **PACKED).logits, each_alone(plain, ids)
        decoded = patched.generate(ids[:, :3], max_new_tokens=2, do_sample=False)
    assert decoded.shape == (2, 5)
    exact = each_alone(plain, ids)
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("family", "inputs", "compiler"),
    [
        ("qwen3_5_text", PACKED, "eager"),
        pytest.param("kimi_linear", PACKED, "aot_eager", marks=pytest.mark.slow),
        pytest.param("lfm2", PACKED, "aot_eager", marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", PACKED | CU_SEQLENS, "inductor", marks=pytest.mark.slow),
    ],
)
def test_torch_compile_takes_one_graph(family, inputs, compiler):
    torch.compiler.reset()
    counters.clear()
    patched, plain = pair(family)
    patched.compile(backend=compiler, fullgraph=True)
    assert_keeps_texts_apart(patched, plain, inputs | {"use_cache": False})
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_a_compiled_decode_step_updates_a_static_cache():
    (patched, plain), ids = pair(), tokens(2, 7)
    cache = transformers.StaticCache(config=patched.config, max_cache_len=8)
    step = torch.compile(patched, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        patched(ids[:, :4], past_key_values=cache)
        ours = [step(x, past_key_values=cache).logits for x in ids[:, 4:].split(1, 1)]
        torch.testing.assert_close(torch.cat(ours, 1), plain(ids).logits[:, 4:], **CLOSE)


def test_a_second_patch_a_copy_and_unpatch():
    patched, plain = pair(recurrent=False)
    for _ in range(2):
        assert fusedops.patch(patched).left == {}
    for model in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_keeps_texts_apart(model, plain, PACKED)
    fusedops.unpatch(patched)
    assert list(map(type, patched.modules())) == list(map(type, plain.modules()))
    assert torch.equal(patched(ids := tokens(2, 12), **PACKED).logits, plain(ids, **PACKED).logits)


def test_the_models_own_attention_still_raises_where_it_would_mix():
    with pytest.raises(NotImplementedError, match="its own attention would mix them"):
        pair(attention=False)[0](tokens(2, 12), **PACKED, use_cache=True)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"linear_conv_kernel_dim": 9}, "wider than 8"),
        ({"linear_key_head_dim": 264}, "above 256"),
    ],
)
def test_a_layer_past_the_kernels_limits_is_left_and_refuses_packing(setting, reason):
    model = tiny_model("qwen3_5_text", **LAYERS | setting).to(DEVICE)
    assert reason in fusedops.patch(model).left["model.layers.0.linear_attn"]
    with pytest.raises(NotImplementedError, match="state carries over"):
        model(tokens(2, 12), **PACKED)


def test_a_forward_that_is_replaced_later_refuses_packing():
    patched, plain = pair()
    patched.model.layers[0].linear_attn.forward = plain.model.layers[0].linear_attn.forward
    with pytest.raises(NotImplementedError, match="replaced a recurrent layer's forward"):
        patched(tokens(2, 12), **PACKED)
