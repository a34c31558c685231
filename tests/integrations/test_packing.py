"""A patched model gives each packed text its own logits, or raises."""

import contextlib
import copy
import threading
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask

import fusedops
from fusedops.integrations.transformers.own_attention import check_kept_apart
from fusedops.integrations.transformers.packing import running
from tests.integrations.pairs import CLOSE, pair, tiny, tokens, with_gradients
from tests.integrations.tiny_families import tiny_model
from tests.support import DEVICE, ints

LENGTHS = [5, 7]


def positions(*lengths, first=0):
    return ints([[first + index for length in lengths for index in range(length)]], torch.int64)


def offsets(*values):
    return {"cu_seq_lens_q": ints(values), "cu_seq_lens_k": ints(values)}


def family_pair(family, **overrides):
    plain = tiny_model(family, **overrides).to(DEVICE)
    patched = copy.deepcopy(plain)
    fusedops.patch(patched)
    return patched, plain


def each_alone(model, ids, lengths=LENGTHS):
    return torch.cat([model(input_ids=text).logits for text in ids.split(lengths, 1)], 1)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "ministral3", "llama4_text"])
def test_families_that_keep_positions_from_their_attention(family, backend):
    sizes = {"num_hidden_layers": 1}
    patched, plain = family_pair(family, **{"text_config": sizes} if "vl" in family else sizes)
    ids = tokens(1, 12)
    with torch.no_grad():
        ours = patched(input_ids=ids, position_ids=positions(*LENGTHS)).logits
        torch.testing.assert_close(ours, each_alone(plain, ids), **CLOSE)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_recomputes_with_the_same_starts(is_reentrant):
    (patched, plain), ids = family_pair("ministral3", num_hidden_layers=1), tokens(1, 12)
    patched.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    logits = patched(ids, torch.ones_like(ids), positions(*LENGTHS)).logits
    patched(ids, position_ids=positions(2, 10))  # another batch, before the first one's backward
    ours, theirs = with_gradients(patched, logits), with_gradients(plain, each_alone(plain, ids))
    torch.testing.assert_close(ours, theirs, **CLOSE)


def test_positions_that_count_from_2():
    (patched, plain), ids = pair("llama"), tokens(1, 12)
    ours = patched(ids, position_ids=positions(*LENGTHS, first=2)).logits
    torch.testing.assert_close(ours, each_alone(plain, ids), **CLOSE)


def test_a_text_may_start_at_any_earlier_position():
    (patched, plain), ids = pair("llama"), tokens(1, 12)
    cut = torch.cat([positions(5), positions(7, first=2)], 1)
    ours = patched(ids, position_ids=cut).logits
    torch.testing.assert_close(ours, each_alone(plain, ids), **CLOSE)
    with pytest.raises(NotImplementedError, match="state carries over"):
        family_pair("mamba2")[0](ids, position_ids=cut)


@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_packing_by_seq_idx_alone_raises(family):
    with pytest.raises(NotImplementedError, match="seq_idx alone"):
        family_pair(family)[0](tokens(1, 12), seq_idx=ints([[0] * 5 + [1] * 7]))


def test_attention_is_claimed_only_where_it_reads_the_text():
    # BLT's entropy model has plain causal attention, and its text is mixed by other layers.
    models = torch.nn.ModuleDict({name: tiny_model(name) for name in ("blt", "gptj", "llama")})
    replaced = fusedops.patch(models).replaced
    assert {name.split(".")[0] for name in replaced if replaced[name] == "attention"} == {"llama"}


def test_gemma_3s_language_model_can_be_patched_for_text():
    plain, ids = tiny_model("gemma3").to(DEVICE), tokens(1, 12)
    patched = copy.deepcopy(plain)
    fusedops.patch(patched.model.language_model)
    ours = patched(ids, position_ids=positions(*LENGTHS)).logits
    torch.testing.assert_close(ours, each_alone(plain, ids), **CLOSE)
    with pytest.raises(NotImplementedError, match="custom mask function"):
        patched(ids, token_type_ids=ints([[0] * 4 + [1] * 4 + [0] * 4]))


def test_an_images_positions_start_no_sequence():
    patched, plain = family_pair("qwen2_5_vl", text_config={"num_hidden_layers": 1})
    # Time, height and width of a 2 x 2 image, and then of two text tokens.
    axes = ints([[[0, 0, 0, 0, 2, 3]], [[0, 0, 1, 1, 2, 3]], [[0, 1, 0, 1, 2, 3]]], torch.int64)
    ids = tokens(1, 12)
    alone = [plain(input_ids=text, position_ids=axes).logits for text in ids.split(6, 1)]
    ours = patched(input_ids=ids, position_ids=axes.repeat(1, 1, 2)).logits
    torch.testing.assert_close(ours, torch.cat(alone, 1), **CLOSE)


def test_offsets_over_several_rows_with_empty_sequences_after(backend):
    (patched, plain), ids = pair("llama", num_hidden_layers=1), tokens(2, 6)
    alone = each_alone(plain, ids.view(1, 12), [2, 4, 5, 1]).view(2, 6, -1)
    ours = patched(ids, **offsets(0, 2, 6, 11, 12, 12, 12)).logits
    torch.testing.assert_close(with_gradients(patched, ours), with_gradients(plain, alone), **CLOSE)


@pytest.mark.parametrize("values", [(0, 4, 12), (0, 6, 3, 12), (0, 6, 13), (1, 6, 12)])
def test_offsets_that_dont_fit_the_batch_raise(values):
    with pytest.raises(NotImplementedError, match="must ascend over the flattened batch"):
        pair("llama")[0](tokens(2, 6), **offsets(*values))


def test_offsets_that_leave_out_the_padding_raise():
    with pytest.raises(NotImplementedError, match="padding included"):
        pair("llama")[0](tokens(1, 7), ints([[0, 0, 1, 1, 1, 1, 1]]), **offsets(0, 3, 5))


@pytest.mark.parametrize("family", ["mamba2", "nemotron_h"])
def test_recurrent_layers_raise_under_the_models_own_attention(family):
    (patched, plain), ids = family_pair(family), tokens(1, 12)
    packed, mask = {"position_ids": positions(*LENGTHS)}, ints([[0] * 3 + [1] * 9])
    for inputs in (packed, offsets(0, 5, 12)):
        with pytest.raises(NotImplementedError, match=r"state carries over in \w+\.layers\.0"):
            patched(ids, **inputs)
    ours, theirs = (
        model.generate(ids, attention_mask=mask, max_new_tokens=2, do_sample=False)
        for model in (patched, plain)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "mamba2"])
def test_keeping_the_models_attention_doesnt_let_recurrent_layers_mix_texts(family):
    model = tiny_model(family).to(DEVICE)
    fusedops.patch(model, attention=False, recurrent=False, norms=False, mlp=False)
    with pytest.raises(NotImplementedError, match="state carries over") as refusal:
        model(tokens(1, 12), position_ids=positions(*LENGTHS), use_cache=False)
    assert "attention=False" not in str(refusal.value)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("is_chosen_later", [False, True])
def test_the_models_own_attention_keeps_texts_apart_or_raises(implementation, is_chosen_later):
    model, ids = tiny("llama"), tokens(2, 12)
    alone, packed = each_alone(model, ids), {"position_ids": positions(*LENGTHS)}
    fusedops.patch(model, attention=is_chosen_later)
    model.set_attn_implementation(implementation)
    torch.testing.assert_close(model(ids, **packed, use_cache=False).logits, alone, **CLOSE)
    own_mask = torch.block_diag(*(torch.ones(n, n) for n in LENGTHS)).tril().log().to(DEVICE)
    ours = model(ids, own_mask.expand(2, 1, -1, -1), **packed).logits
    torch.testing.assert_close(ours, alone, **CLOSE)
    for inputs in (
        packed | {"use_cache": True},
        packed | {"use_cache": False, "attention_mask": torch.ones_like(ids)},
        offsets(0, 5, 12, 24) | {"use_cache": False},
    ):
        with pytest.raises(NotImplementedError, match="its own attention would mix them"):
            model(ids, **inputs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_is_no_packing_to_the_models_own_attention(cache):
    plain, ids, mask = tiny("llama"), tokens(2, 6), ints([[0] * 3 + [1] * 3, [1] * 6])
    fusedops.patch(patched := copy.deepcopy(plain), attention=False)
    options = {"max_new_tokens": 2, "cache_implementation": cache, "disable_compile": True}
    ours, theirs = (m.generate(ids, attention_mask=mask, **options) for m in (patched, plain))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("implementation", "mask", "is_apart"),
    [
        ("flash_attention_2", None, True),
        ("flash_attention_2", torch.ones(1, 12), False),
        ("flex_attention", lambda b, h, q, k: (q >= k) & ((q < 5) == (k < 5)), True),
        ("flex_attention", lambda b, h, q, k: q >= k, False),
    ],
)
def test_flash_and_flex_attention_are_checked_too(implementation, mask, is_apart, monkeypatch):
    attention = SimpleNamespace(config=SimpleNamespace(_attn_implementation=implementation))
    mask = create_block_mask(mask, 1, 1, 12, 12, "cpu") if callable(mask) else mask
    monkeypatch.setattr(running, "starts_for_own_attention", torch.arange(12)[None] == 5)
    with contextlib.nullcontext() if is_apart else pytest.raises(NotImplementedError, match="mix"):
        check_kept_apart(attention, (), {"attention_mask": mask, "position_ids": positions(5, 7)})


def test_checking_the_mask_breaks_no_graph():
    torch.compiler.reset()
    model, ids = tiny("llama", num_hidden_layers=1), tokens(1, 12)
    alone = each_alone(model, ids)
    fusedops.patch(model, attention=False)
    model.train().gradient_checkpointing_enable()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    ours = compiled(ids, position_ids=positions(*LENGTHS), use_cache=False).logits
    torch.testing.assert_close(ours, alone, **CLOSE)


def test_recurrent_layers_raise_by_name():
    plain, ids = tiny_model("qwen3_next").to(DEVICE), tokens(1, 12)
    fusedops.patch(patched := copy.deepcopy(plain), recurrent=False)
    packed = {"position_ids": positions(*LENGTHS), **offsets(0, 5, 12)}
    layers = ", ".join(f"model.layers.{index}.linear_attn" for index in range(3))
    for names in (["position_ids"], ["cu_seq_lens_q"], packed):
        with pytest.raises(NotImplementedError, match=f"state carries over in {layers}"):
            patched(ids, **{name: packed[name] for name in names})
    with torch.no_grad():
        ours = patched(ids, position_ids=positions(12), **offsets(0, 12, 12)).logits
        torch.testing.assert_close(ours, plain(ids).logits, **CLOSE)


def test_a_model_that_only_names_the_implementation_keeps_texts_apart_or_raises():
    fusedops.integrations.transformers.register()
    hybrid, llama = (tiny_model(family).to(DEVICE) for family in ("lfm2", "llama"))
    ids = tokens(1, 12)
    alone = each_alone(llama, ids)
    for model in (hybrid, llama):
        model.set_attn_implementation("fusedops")
    torch.testing.assert_close(llama(ids, position_ids=positions(*LENGTHS)).logits, alone, **CLOSE)
    with pytest.raises(NotImplementedError, match="state carries over in"):
        hybrid(ids, position_ids=positions(*LENGTHS))


@pytest.mark.parametrize("setting", ["attention_chunk_size", "floor_scale"])
def test_llama4_rows_that_outgrow_a_chunk_or_the_floor(setting):
    (patched, plain), ids = family_pair("llama4_text", **{setting: 8}), tokens(1, 12)
    with torch.no_grad():
        for inputs in ({}, offsets(0, 12)):
            torch.testing.assert_close(patched(ids, **inputs).logits, plain(ids).logits, **CLOSE)
        with pytest.raises(NotImplementedError, match=setting):
            patched(ids, position_ids=positions(*LENGTHS))


def test_a_call_that_raises_leaves_no_packing_behind():
    (patched, plain), ids = pair("llama"), tokens(1, 12)
    with pytest.raises(NotImplementedError, match="output_attentions"):
        patched(ids, position_ids=positions(*LENGTHS), output_attentions=True)
    # As `generate` does for a static KV cache, outside any forward pass.
    embeddings = patched.get_input_embeddings()(ids)
    mask = transformers.masking_utils.create_causal_mask(patched.config, embeddings, None, None)
    torch.testing.assert_close(patched(ids, mask).logits, plain(ids).logits, **CLOSE)


def test_threads_keep_their_own_packing():
    (patched, plain), ids = family_pair("ministral3", num_hidden_layers=1), tokens(1, 12)
    # Both threads are past the hooks before either builds its mask.
    barrier, results = threading.Barrier(2, timeout=60), {}

    def wait(*_):
        barrier.wait()

    patched.model.embed_tokens.register_forward_hook(wait)

    def run(lengths):
        results[lengths] = patched(ids, position_ids=positions(*lengths)).logits

    threads = [threading.Thread(target=run, args=[lengths]) for lengths in ((5, 7), (9, 3))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = {lengths: each_alone(plain, ids, lengths) for lengths in ((5, 7), (9, 3))}
    torch.testing.assert_close(results, expected, **CLOSE)


def test_packing_by_positions_breaks_no_graph():
    torch.compiler.reset()
    (patched, plain), graphs = family_pair("ministral3", num_hidden_layers=1), []
    compiled = torch.compile(patched, backend=lambda graph, _: graphs.append(graph) or graph)
    for lengths in ([5, 7], [2, 1, 9], [12]):
        ids = tokens(1, 12)
        ours = compiled(ids, position_ids=positions(*lengths)).logits
        torch.testing.assert_close(ours, each_alone(plain, ids, lengths), **CLOSE)
    assert len(graphs) == 1
