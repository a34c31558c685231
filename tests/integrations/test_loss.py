"""`patch(model, loss=True)` gives the stock model's loss and gradients, with no logits."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from accelerate import cpu_offload
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusedops
from tests.integrations.pairs import CLOSE, pair, tiny, tokens
from tests.integrations.tiny_families import ALL_FAMILIES, tiny_model
from tests.ranks import run_ranks
from tests.support import DEVICE

ONLY_LOSS = dict.fromkeys(("attention", "experts", "norms", "mlp", "recurrent"), False)
ONLY_LOSS["loss"] = True


def labelled(*shape):
    ids = tokens(*shape)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100)}


def loss_and_gradients(model, inputs):
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return (output.loss, grads), output


def assert_fused_and_right(patched, stock, inputs):
    ours, output = loss_and_gradients(patched, inputs)
    theirs, stock_output = loss_and_gradients(stock, inputs)
    assert output.logits is None
    assert list(output) == [name for name in stock_output if name != "logits"]
    torch.testing.assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("granitemoe", {"logits_scaling": 3.0}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
)
def test_ties_softcaps_scales_and_router_losses(family, settings):
    assert_fused_and_right(*pair(family, loss=True, **settings), labelled(2, 9))


def test_the_loss_functions_arguments(backend):
    stock, inputs = tiny("llama"), labelled(2, 9)
    fusedops.patch(patched := copy.deepcopy(stock), **ONLY_LOSS)
    for extra in (
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(7), "shift_labels": tokens(2, 9)},
        {"labels": inputs["input_ids"] % 3, "ignore_index": 1},
    ):
        assert_fused_and_right(patched, stock, inputs | extra)


def test_thirty_steps_give_the_stock_loss_curve():
    batches, curves = [labelled(2, 12) for _ in range(3)], []
    for model in pair("llama", loss=True, tie_word_embeddings=True, num_hidden_layers=1):
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
        for batch in batches * 10:
            losses.append(loss_and_gradients(model, batch)[1].loss.item())
            optimizer.step()
        curves.append(losses)
    torch.testing.assert_close(*curves, **CLOSE)
    assert curves[0][-1] < 0.7 * curves[0][0]


def test_backward_keeps_nothing_with_a_row_of_the_vocabulary_for_each_token():
    model, shapes = pair("llama", loss=True, vocab_size=256)[0], set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.add(x.shape), lambda x: x):
        model(**labelled(30, 15))
    assert {shape for shape in shapes if 256 in shape} == {model.lm_head.weight.shape}


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_a_batch_with_no_label_gives_zero(count):
    inputs = {"input_ids": tokens(1, 4), "labels": tokens(1, 4).fill_(-100)}
    model = pair("llama", loss=True)[0]
    (loss, grads), _ = loss_and_gradients(model, inputs | {"num_items_in_batch": count})
    assert not any(each.any() for each in (loss, *grads.values()))


def test_it_is_still_the_same_model_to_its_users(tmp_path):
    (patched, stock), ids = pair("llama", loss=True), tokens(1, 5)
    torch.testing.assert_close(patched(ids).logits, stock(ids).logits, **CLOSE)
    assert torch.equal(*(model.generate(ids, max_new_tokens=3) for model in (patched, stock)))
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    loss, logits, _ = patched(ids, None, None, None, None, ids, return_dict=False)
    assert logits is None
    torch.testing.assert_close(loss, stock(ids, labels=ids).loss, **CLOSE)
    patched.save_pretrained(tmp_path)
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) is type(stock)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_until_it_is_unpatched(clone):
    (patched, stock), inputs = pair("llama", loss=True), labelled(1, 6)
    assert fusedops.patch(patched, loss=True).replaced["lm_head"] == "loss"  # a second time
    model = clone(patched)
    assert_fused_and_right(model, stock, inputs)
    held_by_a_trainer = model.forward
    fusedops.unpatch(model)
    assert type(model) is type(stock)
    assert torch.equal(held_by_a_trainer(**inputs).logits, stock(**inputs).logits)


def test_a_vocabulary_that_is_resized_later():
    models = pair("llama", loss=True)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(140, mean_resizing=False)
    assert_fused_and_right(*models, labelled(1, 6))


def test_autocast():
    (patched, stock), inputs = pair("llama", loss=True), labelled(2, 9)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = patched(**inputs).loss
    loss.backward()
    assert patched.lm_head.weight.grad.dtype == loss.dtype == torch.float32
    torch.testing.assert_close(loss, stock(**inputs).loss, rtol=0.02, atol=0)


def test_a_softcap_compiles_without_a_graph_break():
    patched, stock = pair("gemma2", loss=True, final_logit_softcapping=1.5, num_hidden_layers=1)
    torch.compiler.reset()
    patched.compile(backend="eager", fullgraph=True)
    assert_fused_and_right(patched, stock, labelled(1, 6) | {"use_cache": False})


def with_lora(model, *targets, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)
    )


def test_lora_under_a_frozen_head():
    stock = with_lora(tiny("llama"), "q_proj")
    report = fusedops.patch(patched := copy.deepcopy(stock), loss=True)
    assert report.replaced["base_model.model.lm_head"] == "loss"
    assert_fused_and_right(patched, stock, labelled(2, 9))


def test_a_head_that_peft_trains_a_copy_of():
    stock, inputs = with_lora(tiny("llama"), "q_proj", modules_to_save=["lm_head"]), labelled(2, 9)
    stock.lm_head.modules_to_save["default"].weight.detach().mul_(2)
    report = fusedops.patch(patched := copy.deepcopy(stock), loss=True)
    assert report.replaced["base_model.model.lm_head"] == "loss"
    assert_fused_and_right(patched, stock, inputs)
    with patched.disable_adapter(), stock.disable_adapter():
        torch.testing.assert_close(patched(**inputs).loss, stock(**inputs).loss, **CLOSE)


def with_hook(model):
    model.lm_head.register_forward_hook(lambda head, args, logits: 2 * logits)
    return model


def with_own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: with_lora(model, "lm_head"), "lora.layer.Linear, not a plain Linear"),
        (with_hook, "a hook may read or change its logits"),
        (with_own_loss, "loss_function is not"),
    ],
)
def test_a_head_that_it_cant_honour_is_left_and_reported(change, reason):
    (patched_first, stock), inputs = pair("llama", loss=True), labelled(1, 6)
    patched_last = change(copy.deepcopy(stock))
    assert reason in str(fusedops.patch(patched_last, loss=True))
    expected = loss_and_gradients(change(stock), inputs)[0]
    torch.testing.assert_close(loss_and_gradients(patched_last, inputs)[0], expected, **CLOSE)
    with pytest.warns(UserWarning, match=reason):
        result = loss_and_gradients(change(patched_first), inputs)[0]
    torch.testing.assert_close(result, expected, **CLOSE)


def test_a_model_with_no_head_is_reported():
    assert fusedops.patch(tiny("llama").model, loss=True).left == {
        "lm_head": "the model has no LM head"
    }


def test_a_learned_scale_gets_its_gradient():
    stock = tiny("cohere")
    stock.logit_scale = torch.nn.Parameter(torch.tensor(0.5, device=DEVICE))
    fusedops.patch(patched := copy.deepcopy(stock), **ONLY_LOSS)
    inputs = labelled(1, 6)
    ours, theirs = (loss_and_gradients(model, inputs)[0] for model in (patched, stock))
    torch.testing.assert_close(ours, theirs, **CLOSE)


def test_a_head_that_accelerate_offloads():
    (patched, stock), inputs = pair("llama", loss=True), labelled(1, 6)
    cpu_offload(patched.train(), torch.device(DEVICE))
    with torch.no_grad():
        output = patched(**inputs)
    assert output.logits is None
    torch.testing.assert_close(output.loss, stock(**inputs).loss, **CLOSE)


def check_fsdp(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    for shards_head in (False, True):
        torch.manual_seed(0)
        patched, stock = (model.cpu() for model in pair("llama", loss=True))
        inputs = {name: tensor.cpu() for name, tensor in labelled(2, 9).items()}
        for module in (*patched.model.layers, *[patched.lm_head] * shards_head, patched):
            fully_shard(module, mesh=mesh)
        (loss, grads), output = loss_and_gradients(patched, inputs)
        assert output.logits is None
        ours = loss, {name: grad.full_tensor() for name, grad in grads.items()}
        torch.testing.assert_close(ours, loss_and_gradients(stock, inputs)[0], **CLOSE)


@pytest.mark.slow
def test_fsdp_with_the_head_in_the_root_or_alone():
    run_ranks(check_fsdp, 2, backend="reference")


# A bias, a scale before a softcap, F.tanh, a weight's dtype, and logits that the forward reads.
QUICK = {"phi": True, "muse_glimmer": True, "recurrent_gemma": True, "mamba": True, "bamba": False}


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ALL_FAMILIES],
)
def test_every_family_is_fused_and_right_or_is_reported(family):
    stock = tiny_model(family)
    report = fusedops.patch(patched := copy.deepcopy(stock), **ONLY_LOSS)
    is_fused = "loss" in report.replaced.values()
    assert is_fused == QUICK.get(family, is_fused)
    if is_fused:
        ids = torch.randint(3, 100, (2, 12))
        assert_fused_and_right(
            patched,
            stock,
            {"input_ids": ids, "labels": ids, "use_cache": False, "output_hidden_states": True},
        )
    else:
        assert type(patched) is type(stock)
        names = {module: name for name, module in patched.named_modules()}
        assert names.get(patched.get_output_embeddings(), "lm_head") in report.left
