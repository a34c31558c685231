"""Hugging Face's Trainer and TRL's trainers give a patched model the stock one's losses."""

import os
from unittest import mock

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import fusedops
from tests.engine.tiny import add_byte_tokenizer
from tests.integrations.pairs import CLOSE, pair, tiny, tokens
from tests.support import DEVICE

TEXTS = [
    "Pages hold keys.",
    "Fuse it.",
    "Experts are sorted.",
    "Read once.",
    "Mask",
    "Rows are packed.",
    "A tile.",
    "Sum in fp32.",
]
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
}
BATCHINGS = {
    "padded": {},
    "packed": {"packing": True, "max_length": 32},
    "padding-free": {"padding_free": True, "max_length": None},
}


@pytest.fixture
def tokenizer(tmp_path):
    tokenizer = add_byte_tokenizer(tmp_path / "tokenizer")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """Trainers set environment variables and singletons that would reach the next test."""
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def settings(tmp_path, **others):
    return {
        "output_dir": tmp_path,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "optim": "sgd",
        "learning_rate": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": DEVICE == "cpu",
        "dataloader_pin_memory": False,
    } | others


def train_and_evaluate(trainer):
    """Return the losses, the final weights, and the graphs and graph breaks that were compiled."""
    torch.compiler.reset()
    counters.clear()
    trainer.train()
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    losses.append(trainer.evaluate()["eval_loss"])
    graphs = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    return torch.tensor(losses), trainer.model.state_dict(), graphs


def assert_trains_alike(make_trainer, family, is_compiled, loss=False):
    ours, theirs = (
        train_and_evaluate(make_trainer(model))
        for model in pair(family, loss, vocab_size=257, num_hidden_layers=1, use_cache=False)
    )
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=1e-4, atol=1e-4)
    (graphs, breaks), (stock_graphs, stock_breaks) = ours[2], theirs[2]
    assert is_compiled <= graphs <= stock_graphs
    assert breaks <= stock_breaks


@pytest.mark.parametrize(
    ("batching", "compiler", "loss"),
    [
        ("padded", None, False),
        ("padded", "eager", True),
        ("padding-free", None, False),
        ("padding-free", None, True),
        pytest.param("padded", "inductor", False, marks=pytest.mark.slow),
        pytest.param("padding-free", "inductor", True, marks=pytest.mark.slow),
    ],
)
def test_trainer(batching, compiler, loss, tokenizer, tmp_path):
    examples = [{"input_ids": tokenizer(text)["input_ids"]} for text in TEXTS]
    collator = transformers.DataCollatorWithFlattening()
    if batching == "padded":
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def make_trainer(model):
        # Accumulation makes the Trainer pass num_items_in_batch for several batches.
        options = {"torch_compile_backend": compiler, "gradient_accumulation_steps": 1 + loss}
        args = transformers.TrainingArguments(**settings(tmp_path, **options))
        return transformers.Trainer(model, args, collator, examples, examples[:4])

    assert_trains_alike(make_trainer, "llama", is_compiled=compiler is not None, loss=loss)


def test_predict_and_compute_metrics_get_the_logits(tmp_path):
    rows = [{"input_ids": [1, 2, token], "labels": [1, 2, token]} for token in range(3, 7)]
    ours, theirs = (
        transformers.Trainer(
            model,
            transformers.TrainingArguments(**settings(tmp_path)),
            compute_metrics=lambda result: {"largest": result.predictions[1].max()},
        ).predict(rows)
        for model in pair("mixtral", loss=True, output_router_logits=True, num_hidden_layers=1)
    )
    assert ours.predictions[1].shape == (4, 3, 128)  # after the router's loss
    torch.testing.assert_close(ours.predictions[1], theirs.predictions[1], **CLOSE)
    assert ours.metrics["test_largest"] == pytest.approx(theirs.metrics["test_largest"], abs=1e-4)


def sft_trainer_maker(tokenizer, tmp_path, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    texts = datasets.Dataset.from_dict({"text": TEXTS})

    def make_trainer(model):
        args = trl.SFTConfig(**settings(tmp_path, pad_to_multiple_of=None, **options))
        return trl.SFTTrainer(
            model,
            args,
            train_dataset=texts,
            eval_dataset=texts.select(range(4)),
            processing_class=tokenizer,
        )

    return make_trainer


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("compiler", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_sft_trainer(batching, compiler, tokenizer, tmp_path):
    options = BATCHINGS[batching] | {"torch_compile_backend": compiler}
    maker = sft_trainer_maker(tokenizer, tmp_path, **options)
    assert_trains_alike(maker, "llama", is_compiled=compiler is not None, loss=batching != "packed")


def test_sft_trainer_packs_qwen3_5_and_gives_the_losses_of_padding(tokenizer, tmp_path):
    """The stock model would mix packed texts. With one batch, both see all texts in each step."""
    patched, plain = pair("qwen3_5_text", **HYBRID, vocab_size=257, use_cache=False)
    whole = {f"per_device_{use}_batch_size": len(TEXTS) for use in ("train", "eval")}
    whole["learning_rate"] = 0.02  # larger steps blow this model's rounding errors up
    ours, theirs = (
        train_and_evaluate(sft_trainer_maker(tokenizer, tmp_path, **whole, **options)(model))
        for model, options in ((patched, BATCHINGS["packed"]), (plain, {}))
    )
    torch.testing.assert_close(ours[:2], theirs[:2], **CLOSE)


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_sft_trainer_packs_rows_for_the_kernels(family, kernels, tokenizer, tmp_path):
    maker = sft_trainer_maker(tokenizer, tmp_path, max_steps=1, **BATCHINGS["packed"])
    assert_trains_alike(maker, family, is_compiled=False)


QUESTIONS = {"prompt": TEXTS[:4], "chosen": TEXTS[4:], "rejected": TEXTS[1:5]}


def trl_trainer(kind, model, tokenizer, tmp_path, uses_lora=False, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    columns = {"SFT": {"text": TEXTS}, "DPO": QUESTIONS, "GRPO": {"prompt": TEXTS[:4]}}[kind]
    extras = {"train_dataset": datasets.Dataset.from_dict(columns), "processing_class": tokenizer}
    if kind == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
        extras["reward_funcs"] = reward_for_length
    if uses_lora:
        lora = pytest.importorskip("peft").LoraConfig
        extras["peft_config"] = lora(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    args = getattr(trl, f"{kind}Config")(**settings(tmp_path, max_steps=2, **options))
    return getattr(trl, f"{kind}Trainer")(model=model, args=args, **extras)


def reward_for_length(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def metrics_of(trainer):
    trainer.train()
    steps = [log for log in trainer.state.log_history if "loss" in log]
    return [{name: float(x) for name, x in log.items() if "time" not in name} for log in steps]


@pytest.mark.parametrize(
    ("kind", "family", "options"),
    [
        ("SFT", "gemma2", {}),
        ("DPO", "llama", {"use_weighting": True}),
        ("GRPO", "llama", {"temperature": 0.7}),
        ("DPO", "llama", {"uses_lora": True}),
        pytest.param("GRPO", "llama", {"uses_lora": True}, marks=pytest.mark.slow),
        pytest.param("GRPO", "llama", {"cast_lm_head_to_fp32": True}, marks=pytest.mark.slow),
        pytest.param("SFT", "granitemoe", {"loss_type": "dft"}, marks=pytest.mark.slow),
    ],
)
def test_trl_runs_on_our_head_with_the_stock_metrics(kind, family, options, tokenizer, tmp_path):
    sizes = {"vocab_size": 257, "num_hidden_layers": 1, "logits_scaling": 3.0}
    sizes |= {"final_logit_softcapping": 1.5} if family == "gemma2" else {}
    tiny(family, **sizes).save_pretrained(tmp_path / "model")  # the reference is loaded from it
    patched, stock = (
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "model", attn_implementation="eager"
        )
        for _ in range(2)
    )
    fusedops.patch(patched, loss=True)
    theirs = pytest.importorskip("trl.kernels").ChunkedLogProbFunction
    expected = metrics_of(trl_trainer(kind, stock, tokenizer, tmp_path, **options))
    with mock.patch.object(theirs, "apply", side_effect=AssertionError("TRL's head ran")):
        trainer = trl_trainer(kind, patched, tokenizer, tmp_path, **options)
        metrics = metrics_of(trainer)
    assert {"loss", "entropy", "grad_norm"} <= metrics[1].keys()
    torch.testing.assert_close(metrics, expected, **CLOSE)
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(input_ids=(ids := tokens(1, 3)), labels=ids, fused_lm_head=True)
        assert "fusedops::_linear_log_softmax_scores" in {each.name for each in profile.events()}
