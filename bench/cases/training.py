"""Forward and backward of a model's layers on a packed batch: patched, unpatched, and Liger's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

import fusedops
from bench.case import Case, Settings
from bench.cases.peers import need_gpu
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import LLAMA_3_2_1B, LLAMA_3_8B, QWEN3_30B_A3B, ModelShape
from fusedops.devtools.timing import Call

_LAYERS = 2


def cases(settings: Settings) -> Iterator[Case]:
    (model,) = settings.models(QWEN3_30B_A3B)
    for tokens in settings.sizes(8192):
        yield Case(
            f"training step/{model.name}/{_LAYERS}-layers",
            tokens,
            partial(_batch, model, settings.trace.prompts(tokens)),
            partial(_step, model, fusedops.patch),
            {
                "transformers": partial(_step, model, lambda _: None),
                "liger": partial(_step, model, _apply_liger),
            },
            on_host=True,
            is_compared=True,
        )
    llamas = {
        f"{_LAYERS}-layers-and-loss": (LLAMA_3_8B, {"num_hidden_layers": _LAYERS}),
        "whole-model": (
            LLAMA_3_2_1B,
            {"num_hidden_layers": 1 if settings.smoke else 16, "tie_word_embeddings": True},
        ),
    }
    for name, (shape, config) in llamas.items():
        (model,) = settings.models(shape)
        step = partial(_step_with_loss, model, config)
        for tokens in settings.sizes(8192):
            yield Case(
                f"training step/{model.name}/{name}",
                tokens,
                partial(_labelled_batch, model, settings.trace.prompts(tokens)),
                partial(step, partial(fusedops.patch, loss=True)),
                {
                    "transformers": partial(step, lambda _: None),
                    "liger": partial(_with_liger, step),
                },
                on_host=True,
                is_compared=True,
            )


def _batch(
    model: ModelShape, lengths: list[int], make: Inputs
) -> tuple[dict[str, Any], torch.Tensor]:
    positions = make.indices([p for length in lengths for p in range(length)]).long()
    x = make.normal(1, len(positions), model.hidden, std=0.02)  # as an embedding starts
    # Unpatched, the sequences are kept apart only without a cache.
    inputs = {"inputs_embeds": x, "position_ids": positions[None], "use_cache": False}
    return inputs, make.routing(len(positions), model)[1].long()


def _step(shape: ModelShape, switch: Any, inputs: tuple[dict[str, Any], torch.Tensor]) -> Call:
    """With no vocabulary and no optimiser, which no implementation here changes."""
    import transformers

    config = transformers.Qwen3MoeConfig(
        vocab_size=1, hidden_size=shape.hidden, num_hidden_layers=_LAYERS, head_dim=shape.head_dim,
        num_attention_heads=shape.q_heads, num_key_value_heads=shape.kv_heads,
        num_experts=shape.num_experts, num_experts_per_tok=shape.top_k,
        moe_intermediate_size=shape.intermediate, norm_topk_prob=True,
    )  # fmt: skip
    batch, ids = inputs
    x = batch["inputs_embeds"]
    torch.manual_seed(0)
    with x.device:
        model = transformers.AutoModel.from_config(config, dtype=x.dtype).train()
    switch(model)
    for layer in model.layers:
        # The same experts for all, or rounding would tip near-ties and no two results would agree.
        layer.mlp.gate.register_forward_hook(lambda _, __, routed: (*routed[:2], ids))

    def call() -> list[torch.Tensor]:
        model.zero_grad()
        hidden = model(**batch).last_hidden_state
        hidden.backward(x)
        if x.is_cuda:
            torch.cuda.synchronize()
        return [hidden[0].detach(), model.layers[0].input_layernorm.weight.grad]

    return call


def _apply_liger(model: Any) -> None:
    """It patches transformers' classes for the whole process, so it runs last."""
    need_gpu(next(model.parameters()))
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_moe

    apply_liger_kernel_to_qwen3_moe(model=model, fused_linear_cross_entropy=False)


def _labelled_batch(model: ModelShape, lengths: list[int], make: Inputs) -> dict[str, Any]:
    positions = make.indices([p for length in lengths for p in range(length)]).long()[None]
    ids = make.targets(positions.numel(), model.vocab)[None]
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


def _step_with_loss(
    shape: ModelShape, settings: dict[str, Any], switch: Any, batch: dict[str, Any]
) -> Call:
    """A Llama from its embedding to its loss, with no optimiser."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=shape.vocab, hidden_size=shape.hidden, head_dim=shape.head_dim,
        num_attention_heads=shape.q_heads, num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.intermediate, bos_token_id=None, eos_token_id=None, **settings,
    )  # fmt: skip
    device = batch["input_ids"].device
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    switch(model)

    def call() -> list[torch.Tensor]:
        loss = model(**batch).loss
        loss.backward()
        results = [loss.detach(), model.model.norm.weight.grad]
        model.zero_grad()  # so that the next call's peak memory counts its gradients
        if device.type == "cuda":
            torch.cuda.synchronize()
        return results

    return call


def _with_liger(step: Callable[..., Call], batch: dict[str, Any]) -> Call:
    """Liger rebinds names in transformers' Llama module. Here they hold only during its calls."""
    need_gpu(batch["input_ids"])
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    with mock.patch.dict(names := vars(modeling_llama)):
        call = step(lambda model: apply_liger_kernel_to_llama(model=model), batch)
        ligers_names = dict(names)

    def call_with_ligers_names() -> object:
        with mock.patch.dict(names, ligers_names):
            return call()

    return call_with_ligers_names
