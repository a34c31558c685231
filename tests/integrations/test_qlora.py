"""LoRA adapters train on top of packed weights, under PEFT and torch's wrappers."""

import copy
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel

import fusedops
from fusedops.engine.quantizing.pipeline import quantize_model
from fusedops.integrations.transformers import from_quantized
from fusedops.nn import W4A4Linear
from tests.engine.makers import GPT_OSS, MAKERS, save_quantized
from tests.engine.test_pretrained import SMOLLM
from tests.integrations.test_quantized import load, our_folder
from tests.ranks import run_ranks
from tests.support import DEVICE

peft = pytest.importorskip("peft")
TOKENS = torch.arange(48).view(4, 12) * 7 % 90
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def with_lora(model, targets=ATTENTION, **options):
    """The same adapters every time, and none of them zero, so that all have gradients."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def gradients(model, tokens=TOKENS):
    model(tokens, labels=tokens).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def packed_codes(model):
    return [p.clone() for name, p in model.named_parameters() if name.endswith(".codes")]


@pytest.mark.parametrize("name", ["ours", "awq", "ct-nvfp4", "fp8", "gpt_oss"])
def test_gradients_are_those_of_the_dequantized_model(tmp_path, name):
    """Attention comes before the experts, so its adapters' gradients have passed through them."""
    if name == "ours":
        ours = load(our_folder(tmp_path, "granitemoe"))
        plain = copy.deepcopy(ours).dequantize()
    else:
        family = "gpt_oss" if name == "gpt_oss" else "mixtral"
        plain = save_quantized(tmp_path, MAKERS.get(name, GPT_OSS), family)
        ours = from_quantized(tmp_path)
    actual, expected = (gradients(with_lora(model)) for model in (ours, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert all(gradient.any() for gradient in actual.values())


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_trainer_fits_an_adapter_that_saves_loads_and_merges(tmp_path, family):
    folder = our_folder(tmp_path, family)
    base = peft.prepare_model_for_kbit_training(load(folder))
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    )
    before, codes = model(TOKENS, labels=TOKENS).loss, packed_codes(model)
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=8, learning_rate=1e-2, gradient_checkpointing=True,
        use_cpu=True, disable_tqdm=True, report_to=[],
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    trained = model.eval()(TOKENS, labels=TOKENS)
    assert trained.loss < 0.9 * before
    assert codes
    torch.testing.assert_close(packed_codes(model), codes)

    loaded = peft.PeftModel.from_pretrained(load(folder), tmp_path / "run" / "checkpoint-8")
    assert torch.equal(loaded(TOKENS).logits, trained.logits)
    by_name = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "checkpoint-8")
    assert torch.equal(by_name(TOKENS).logits, trained.logits)
    loaded.dequantize()
    merged = loaded.merge_and_unload()
    torch.testing.assert_close(merged(TOKENS).logits, trained.logits, rtol=0, atol=1e-3)


def test_peft_adapts_a_layer_in_any_module():
    layer, x = W4A4Linear.from_linear(torch.nn.Linear(64, 8)), torch.randn(3, 64)
    model = with_lora(torch.nn.Sequential(layer), ["0"])
    (adapted,) = model.base_model.model
    assert torch.equal(model(x), layer(x) + 2 * adapted.lora_B.default(adapted.lora_A.default(x)))


def test_functional_call_and_compile(tmp_path):
    model, other = (load(our_folder(tmp_path / name, "mixtral", act_bits=8)) for name in "ab")
    model, other = with_lora(model), with_lora(other)
    assert torch.equal(
        functional_call(model, other.state_dict(), TOKENS).logits, other(TOKENS).logits
    )
    adapters = {
        name: p.detach().requires_grad_() for name, p in model.named_parameters() if p.requires_grad
    }
    loss = functional_call(model, adapters, TOKENS, {"labels": TOKENS}).loss
    expected = gradients(model)
    actual = torch.autograd.grad(loss, [*adapters.values()])
    torch.testing.assert_close(dict(zip(adapters, actual, strict=True)), expected)
    layer, x = model.base_model.model.model.layers[0], torch.randn(2, 3, 64)
    for block in (layer.mlp, layer.self_attn.q_proj):
        torch.testing.assert_close(
            torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x)
        )


def train_on_ranks(rank, size, folder):
    expected = gradients(with_lora(load(folder)))
    share = TOKENS.chunk(size)[rank]

    ddp = DistributedDataParallel(with_lora(load(folder)))
    # Two forward passes, since a weight that DDP broadcast again would spoil the first graph.
    sum(ddp(share, labels=share).loss / 2 for _ in range(2)).backward()
    actual = {name: p.grad for name, p in ddp.module.named_parameters() if p.requires_grad}
    torch.testing.assert_close(actual, expected)

    def sharded(**options):
        model, mesh = with_lora(load(folder)), init_device_mesh("cpu", (size,))
        for module in (*model.base_model.model.model.layers, model):
            fully_shard(module, mesh=mesh, **options)
        return model

    model, whole = sharded(), with_lora(load(folder)).state_dict()
    actual = {name: grad.full_tensor() for name, grad in gradients(model, share).items()}
    torch.testing.assert_close(actual, expected)
    for name, codes in model.named_parameters():
        assert not name.endswith(".codes") or size * len(codes.to_local()) == len(codes)
    full = StateDictOptions(full_state_dict=True)
    torch.testing.assert_close(get_model_state_dict(model, options=full), dict(whole))
    for options in (None, full):
        state = copy.deepcopy(get_model_state_dict(model, options=options))
        for parameter in model.parameters():
            parameter.detach().zero_()
        set_model_state_dict(model, state, options=options)
        torch.testing.assert_close(get_model_state_dict(model, options=full), dict(whole))
    mixed = sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    loss = with_lora(load(folder))(share, labels=share).loss
    torch.testing.assert_close(mixed(share, labels=share).loss.float(), loss, rtol=0.05, atol=0)


def test_ddp_and_fsdp2(tmp_path):
    run_ranks(train_on_ranks, 2, our_folder(tmp_path, "qwen3_moe"))


@pytest.mark.hub
@pytest.mark.slow
def test_thirty_steps_on_smollm_lower_the_loss(tmp_path):
    text = Path(__file__).parents[2] / "LICENSE"
    quantize_model(
        SMOLLM, tmp_path / "int4", calibration=text, act_bits=16, recipe="integer", count=1, seed=0,
        device=torch.device(DEVICE), progress=lambda layers, _: layers,
    )  # fmt: skip
    base = load(tmp_path / "int4", dtype="float32").to(DEVICE)
    model, codes = (
        peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")),
        packed_codes(base),
    )
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(text.read_text()[5000:])
    batches = torch.tensor(tokens[:192], device=DEVICE).view(3, 1, 64)
    optimizer, losses = (
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4),
        [],
    )
    for batch in [*batches] * 10:
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"the mean loss went from {sum(losses[:3]) / 3:.2f} to {sum(losses[-3:]) / 3:.2f}")
    assert sum(losses[-3:]) < 0.7 * sum(losses[:3])
    torch.testing.assert_close(packed_codes(model), codes)
    assert sum(each.nbytes for each in codes) < 0.65 * 106e6  # bytes for each of its 106M weights


@pytest.mark.parametrize(
    ("family", "recipe"),
    [pytest.param("mixtral", "integer", marks=pytest.mark.slow), ("llama", "nvfp4")],
)
def test_the_kernels_give_the_references_gradients(tmp_path, kernels, family, recipe):
    with fusedops.backend("reference"):
        folder = our_folder(tmp_path, family, recipe)
        expected = gradients(with_lora(from_quantized(folder)), TOKENS[:1])
    actual = gradients(with_lora(from_quantized(folder, device_map=DEVICE)), TOKENS[:1].to(DEVICE))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_device=False)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(("made_for", "trained"), [(4, 16), (16, 8)])
def test_an_adapter_reloads_with_the_activations_it_had(tmp_path, family, made_for, trained):
    folder, saved = our_folder(tmp_path, family, act_bits=made_for), tmp_path / "adapter"
    model = with_lora(from_quantized(folder, act_bits=trained))
    model.base_model.model.model.layers[0].self_attn.o_proj.base_layer.act_bits = 4
    model.save_pretrained(saved)
    for loaded in (
        peft.AutoPeftModelForCausalLM.from_pretrained(saved),
        transformers.AutoModelForCausalLM.from_pretrained(saved),
        peft.PeftMixedModel.from_pretrained(from_quantized(folder), saved),
        peft.PeftModel.from_pretrained(from_quantized(folder), saved),
    ):
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    chosen = peft.PeftModel.from_pretrained(from_quantized(folder, act_bits=made_for), saved)
    assert chosen.base_model.model.model.layers[0].self_attn.q_proj.base_layer.act_bits == made_for

    other = load(folder)
    other.add_adapter(peft.LoraConfig(target_modules=ATTENTION))
    other.save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="were trained with different activation bits"):
        loaded.load_adapter(tmp_path / "other", "other")


def test_an_adapter_does_not_cross_the_nvfp4_recipes_smoothing(tmp_path):
    folder = our_folder(tmp_path, recipe="nvfp4")
    loaders = {
        "on_floats": partial(load, tmp_path / "float"),
        "on_nvfp4": partial(from_quantized, folder),
    }
    for name, other in permutations(loaders):
        with_lora(loaders[name]()).save_pretrained(tmp_path / name)
        peft.PeftModel.from_pretrained(loaders[name](), tmp_path / name)
        with pytest.raises(ValueError, match="the nvfp4 recipe has rescaled the layers' inputs"):
            peft.PeftModel.from_pretrained(loaders[other](), tmp_path / name)


@pytest.mark.slow
def test_another_library_may_not_run_an_adapter_with_other_activations(tmp_path):
    pytest.importorskip("compressed_tensors")
    folder = our_folder(tmp_path, recipe="nvfp4", act_bits=4)
    with_lora(from_quantized(folder, act_bits=16)).save_pretrained(tmp_path / "adapter")
    options = transformers.CompressedTensorsConfig(run_compressed=False)
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=options
        )
    with pytest.raises(ValueError, match="trained with 16-bit activations, and this model has 4"):
        peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
def test_merging_into_packed_weights_names_the_way(tmp_path, merge):
    model = with_lora(load(our_folder(tmp_path)))
    expected = model(TOKENS).logits
    with pytest.raises(AttributeError, match=r"dequantize\(\)"):
        getattr(model, merge)()
    assert torch.equal(model(TOKENS).logits, expected)
