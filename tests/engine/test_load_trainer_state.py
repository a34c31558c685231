"""`load_weights` takes the state dict of a model under PEFT or FSDP2."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fusedops import LLM
from fusedops.checkpoints import deferred
from fusedops.integrations.transformers import from_quantized
from tests.engine.test_load_weights import assert_runs_as, old_and_new
from tests.ranks import run_ranks

peft = pytest.importorskip("peft")
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapted(model, target_modules=("q_proj", "v_proj"), **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=list(target_modules), **options)
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    _, new = old_and_new(folder, attention_bias=True, tie_word_embeddings=False)
    return LLM(folder / "old", dtype="float32"), new


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "lora_bias": True},
        {"use_dora": True, "modules_to_save": ["norm"]},
        {"target_modules": ["embed_tokens", "lm_head", "up_proj"]},
    ],
    ids=["lora", "dora", "embedding"],
)
def test_the_engine_runs_as_the_peft_model_does(llama, options):
    llm, model = llama[0], adapted(copy.deepcopy(llama[1]), **options)
    state = model.state_dict()
    llm.load_weights(state.items())
    assert_runs_as(llm, model)
    with model.disable_adapter():
        llm.load_weights(state)
    assert_runs_as(llm, llama[1])
    model.merge_adapter()
    llm.load_weights(model.named_parameters())
    assert_runs_as(llm, model)


def test_only_the_active_adapters_count_and_may_come_alone(llama):
    llm, model = llama[0], adapted(copy.deepcopy(llama[1]))
    llm.load_weights(llama[1].state_dict())
    for name in ("second", "idle"):
        model.add_adapter(name, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    llm.load_weights(peft.get_peft_model_state_dict(model))
    assert_runs_as(llm, model)


def test_an_adapter_of_unknown_settings_changes_nothing(llama):
    llm, model = llama[0], adapted(copy.deepcopy(llama[1]))
    llm.load_weights(llama[1].state_dict())
    with pytest.raises(ValueError, match="so its adapter's settings are unknown"):
        llm.load_weights(copy.deepcopy(model.state_dict()))
    with pytest.raises(ValueError, match=r"the model has no weight model\.extra"):
        llm.load_weights(model.state_dict() | {"base_model.model.model.extra": torch.ones(1)})
    assert_runs_as(llm, llama[1])


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_adapters_on_float_and_packed_experts(tmp_path, family, format):
    _, new = old_and_new(tmp_path, family, num_hidden_layers=2)
    model = adapted(from_quantized(tmp_path / "new", format=format) if format else new, **EXPERTS)
    llm = LLM(tmp_path / "old", dtype="float32")
    llm.load_weights(model.state_dict())
    assert_runs_as(llm, model)


def test_an_offloaded_shard_is_gathered_on_its_meshs_device():
    class DTensor(torch.Tensor):
        device_mesh = SimpleNamespace(device_type="meta")

        def full_tensor(self):
            return self

    assert deferred.whole(torch.ones(2).as_subclass(DTensor)).is_meta


def check_sharded(rank, size, folder):
    mesh = init_device_mesh("cpu", (size,))
    whole = adapted(from_quantized(folder / "new", format="nvfp4"), use_dora=True)
    floats = copy.deepcopy(whole)
    floats.dequantize()
    for model, ranks in ((whole, size), (floats.merge_and_unload(), 1)):
        sharded = copy.deepcopy(model)
        for module in (*getattr(sharded.model, "model", sharded.model).layers, sharded):
            fully_shard(module, mesh=mesh)
        with LLM(folder / "old", dtype="float32", device="cpu", tensor_parallel_size=ranks) as llm:
            llm.load_weights(sharded.state_dict())
            assert_runs_as(llm, whole)


def test_fsdp2s_shards_with_and_without_tensor_parallelism(tmp_path):
    old_and_new(tmp_path, attention_bias=True)
    run_ranks(check_sharded, 2, tmp_path, backend="reference")
