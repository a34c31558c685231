"""A patched model against the same model, eager and unpatched."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import transformers

import fusedops
from tests.integrations.pairs import CLOSE, every_family, pair, tiny, tokens, with_gradients
from tests.integrations.tiny_families import tiny_model
from tests.support import DEVICE, counted, ints, slow_after


@every_family
def test_left_and_right_padding(family, backend):
    ids, mask = tokens(3, 9), ints([[1] * 9, [0] * 3 + [1] * 6, [1] * 7 + [0] * 2])
    ours, theirs = (
        with_gradients(model, model(ids, attention_mask=mask).logits[mask.bool()])
        for model in pair(family, num_key_value_heads=2)
    )
    torch.testing.assert_close(ours, theirs, **CLOSE)


@every_family
@pytest.mark.parametrize("options", [{}, {"use_cache": False}], ids=["cache", "no-cache"])
def test_packed_sequences_are_as_if_alone(family, options):
    (patched, plain), ids, lengths = pair(family), tokens(2, 12), [7, 1, 4]
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None]
    alone = torch.cat([plain(part).logits for part in ids.split(lengths, 1)], 1)
    ours = with_gradients(patched, patched(ids, position_ids=positions, **options).logits)
    torch.testing.assert_close(ours, with_gradients(plain, alone), **CLOSE)


def greedy(model, ids, mask, count, **options):
    result = model.generate(
        ids, attention_mask=mask, max_new_tokens=count, do_sample=False, disable_compile=True,
        output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip
    return result.sequences, result.logits


@every_family
@pytest.mark.parametrize(
    ("cache", "backend"),
    slow_after(
        3,
        *(("dynamic", "triton"), ("dynamic", "reference")),
        *(("static", "reference"), ("static", "triton")),
    ),
    indirect=["backend"],
)
def test_greedy_tokens(family, cache, backend):
    # The short prompt's padding is still inside the window when decoding begins.
    ids, mask = tokens(2, 3), ints([[1, 1, 1], [0, 1, 1]])
    count = 3 if backend == "triton" else 7
    ours, theirs = (
        greedy(model, ids, mask, count, cache_implementation=cache)
        for model in pair(family, num_attention_heads=4, num_key_value_heads=2)
    )
    torch.testing.assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("is_static", [False, True])
def test_chunks_after_a_cache_and_decoding_after_right_padding(family, is_static):
    ids, mask, results = tokens(2, 12), ints([[0] * 4 + [1] * 8, [1] * 9 + [0, 1, 1]]), []
    for model in pair(family):
        cache = transformers.DynamicCache(config=model.config)
        cache = transformers.StaticCache(model.config, 16) if is_static else cache
        with torch.no_grad():
            logits = [
                model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
                for start, end in ((0, 3), (3, 10), (10, 11), (11, 12))
            ]
        results.append(torch.cat(logits, 1)[mask.bool()])
    torch.testing.assert_close(*results, **CLOSE)


@every_family
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_lora_with_gradient_checkpointing(family, is_reentrant):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    if family in ("llama", "gemma2"):
        config.target_modules |= {"gate_proj", "down_proj"}
    if family in ("qwen3_moe", "gpt_oss"):
        config.target_parameters = ["mlp.experts.gate_up_proj"]
    plain = peft.get_peft_model(tiny(family), config).train()
    patched, ids = copy.deepcopy(plain), tokens(2, 7)
    assert fusedops.patch(patched).left == {}
    patched.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    ours, theirs = (with_gradients(model, model(ids).logits) for model in (patched, plain))
    torch.testing.assert_close(ours, theirs, **CLOSE)


@pytest.mark.slow
def test_30_steps_on_packed_text_give_the_same_losses(kernels):
    lines = Path(__file__).parents[2].joinpath("LICENSE").read_bytes().split(b"\n")
    texts = [list(line.strip()[:14]) for line in lines if len(line.strip()) > 1]
    collate, curves = transformers.DataCollatorWithFlattening(), []
    for model in pair("qwen3_moe", num_hidden_layers=1):
        optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=0.2), []
        for step in range(30):
            batch = collate([{"input_ids": text} for text in texts[step : step + 2]])
            loss = model(**{k: v.to(DEVICE) for k, v in batch.items()}, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        curves.append(losses)
    assert curves[0] == pytest.approx(curves[1], abs=1e-3)
    assert curves[0][-1] < 0.8 * curves[0][0]


@pytest.mark.parametrize(
    ("family", "own"), [("gemma2", {"swiglu"}), ("gpt_oss", {"gate_up_decode", "down_decode"})]
)
def test_the_kernels_really_run(family, own, kernels):
    model = pair(family)[0].cpu()
    with counted() as launches:
        model(tokens(1, 3).cpu())
    assert {launch.kernel.removesuffix("_kernel") for launch in launches} >= {
        "attention",
        "rms_norm",
        *own,
    }


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "gpt_oss"])
def test_it_compiles_whole(family):
    torch.compiler.reset()
    (patched, plain), ids, mask = pair(family), tokens(2, 7), ints([[1] * 7, [0] * 2 + [1] * 5])
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    ours, theirs = (
        with_gradients(model, run(ids, attention_mask=mask, use_cache=False).logits[mask.bool()])
        for model, run in ((patched, compiled), (plain, plain))
    )
    torch.testing.assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_bf16_is_no_further_from_fp32_than_the_unpatched_model(family, is_autocast):
    (patched, plain), ids = pair(family, num_experts_per_tok=3), tokens(2, 9)
    exact, errors = plain(ids).logits, []
    for model in (patched, plain):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_autocast):
            logits = (model if is_autocast else model.bfloat16())(ids).logits
        errors.append((logits - exact).norm())
    assert errors[0] <= 2 * errors[1]


def test_the_names_work_by_themselves_and_a_saved_model_needs_no_fusedops(tmp_path):
    patched, plain = pair("mixtral")
    assert list(patched.state_dict()) == list(plain.state_dict())
    patched.save_pretrained(tmp_path)
    assert "fusedops" not in (tmp_path / "config.json").read_text()
    fusedops.integrations.transformers.register()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="fusedops", experts_implementation="fusedops"
    ).to(DEVICE)
    ids = tokens(1, 8)
    for model in (loaded, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            torch.testing.assert_close(model(ids).logits, plain(ids).logits, **CLOSE)
        assert sum("fusedops" in str(op) for op in counter.get_flop_counts()["Global"]) == 2


def test_the_report_says_what_was_left_and_why():
    model = tiny("llama", hidden_act="relu")
    model.model.norm.forward = lambda x: x
    report = fusedops.patch(model, attention=False)
    assert str(report).splitlines() == [
        "replaced: norms 4",
        "left model.layers.0.self_attn and 1 more: attention=False",
        "left model.layers.0.mlp and 1 more: fusedops has no activation ReLU",
        "left model.norm: something else has replaced its forward",
    ]
    assert fusedops.patch(model, attention=False) == report
    with pytest.raises(TypeError, match="expected a transformers model"):
        fusedops.patch(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("family", "sizes", "kind"),
    [("phi3", {}, "MLP"), ("gemma4_text", {"num_hidden_layers": 2}, "RMSNorm")],
)
def test_phi3s_fused_mlp_and_gemma4s_norms(family, sizes, kind, backend):
    plain = tiny_model(family, **{"num_hidden_layers": 1} | sizes).to(DEVICE)
    patched, ids = copy.deepcopy(plain), tokens(1, 5)
    report = fusedops.patch(patched, attention=False)
    wanted = {name for name, each in plain.named_modules() if type(each).__name__.endswith(kind)}
    assert wanted
    assert wanted <= report.replaced.keys()
    ours, theirs = (with_gradients(model, model(ids).logits) for model in (patched, plain))
    torch.testing.assert_close(ours, theirs, **CLOSE)


def test_a_gate_of_a_models_own_is_left_or_refused():
    model = tiny("gpt_oss")
    model.model.layers[1].mlp.experts.limit = 1.0
    assert "has a gate or an activation" in fusedops.patch(model).left["model.layers.0.mlp.experts"]
    assert model.config._experts_implementation == "eager"
    model.set_experts_implementation("fusedops")
    with pytest.raises(NotImplementedError, match="has a gate or an activation"):
        model(tokens(1, 2))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 7, 7, dtype=torch.bool)}, "a custom 4-D mask"),
        ({"attention_mask": torch.zeros(1, 1, 7, 7)}, "a custom 4-D mask"),
        ({"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1]])}, "padding between the tokens"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "causal"),
        ({}, r"attention dropout \(0.1\)"),
    ],
)
def test_what_it_cant_honour_raises(inputs, message):
    model = pair("gemma2", attention_dropout=0.1)[0].train(not inputs)
    inputs = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in inputs.items()}
    with pytest.raises(NotImplementedError, match=message):
        model(tokens(1, 7), **inputs)


def test_cu_seq_lens_part_sequences_and_break_no_graph():
    torch.compiler.reset()
    (patched, plain), ids = pair("llama"), tokens(1, 9)
    alone = torch.cat([plain(part).logits for part in ids.split([4, 5], 1)], 1)
    options = {
        "cu_seq_lens_q": ints([0, 4, 9]),
        "cu_seq_lens_k": ints([0, 4, 9]),
        "use_cache": False,
    }
    graphs = []
    compiled = torch.compile(patched, backend=lambda graph, _: graphs.append(graph) or graph)
    # RoPE is relative, so positions that run on give the same logits.
    for model in (patched, compiled):
        torch.testing.assert_close(model(ids, **options).logits, alone, **CLOSE)
    assert len(graphs) == 1


def test_compiled_inference_lays_out_its_batch_once():
    torch.compiler.reset()
    (patched, plain), graphs = pair("llama"), []
    compiled = torch.compile(
        patched, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with torch.no_grad():
        for ids in tokens(2, 2, 6):
            ours = compiled(ids, position_ids=torch.arange(6, device=DEVICE)[None]).logits
            torch.testing.assert_close(ours, plain(ids).logits, **CLOSE)
    assert graphs[0].code.count("fusedops_transformers.nonzero") == 1


def test_a_first_token_at_position_0_still_sees_the_cache():
    ids, results = tokens(1, 8), []
    for model in pair("llama"):
        cache = model(ids[:, :5]).past_key_values
        results.append(
            model(ids[:, 5:], position_ids=ints([[0, 1, 2]]), past_key_values=cache).logits
        )
    torch.testing.assert_close(*results, **CLOSE)


def test_attention_with_more_to_it_is_left():
    model = tiny("llama")
    model.model.layers[1].self_attn.indexer = torch.nn.Identity()
    assert "nothing for its indexer" in fusedops.patch(model).left["model.layers.0.self_attn"]
