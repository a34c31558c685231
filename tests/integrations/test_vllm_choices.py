"""The vLLM plug-in's decisions, which need no vLLM. tests/vllm_plugin has it apply them."""

import json
from types import SimpleNamespace as Config

import pytest
import torch
import transformers

from fusedops.integrations.vllm import _refusals
from fusedops.integrations.vllm._folder import QuantizedFolder
from fusedops.integrations.vllm._mla_costs import count_absorbed


def vllm_config(sleeps=False, gigabytes=0, group=0, transfer=None, load_format="auto"):
    offload = Config(
        uva=Config(cpu_offload_gb=gigabytes), prefetch=Config(offload_group_size=group)
    )
    return Config(
        model_config=Config(enable_sleep_mode=sleeps),
        offload_config=offload,
        load_config=Config(load_format=load_format),
        weight_transfer_config=transfer,
    )


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"sleeps": True}, "--enable-sleep-mode"),
        ({"gigabytes": 0.5}, "--cpu-offload-gb"),
        ({"group": 2}, "--offload-group-size"),
        ({"transfer": Config()}, "--weight-transfer-config"),
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
    ],
)
def test_what_would_lose_a_folders_weights_is_refused(options, flag):
    _refusals.check_folder_options(vllm_config())
    with pytest.raises(ValueError, match=f"can't be served with {flag}$"):
        _refusals.check_folder_options(vllm_config(**options))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe_text", "qwen3_next"])
def test_a_quantized_hybrid_is_refused_before_its_folder_is_read(tmp_path, family):
    with pytest.raises(ValueError, match="whose model has linear attention"):
        QuantizedFolder(str(tmp_path), None, transformers.AutoConfig.for_model(family), {})


@pytest.mark.parametrize(
    "exchange", [{"dp_size": 2}, {"sp_size": 2}, {"use_all2all_kernels": True}]
)
def test_another_all_to_all_backend_is_refused_where_it_would_run(exchange):
    alone = {"dp_size": 1, "sp_size": 1, "use_all2all_kernels": False}
    deep_ep = {"all2all_backend": "deepep_low_latency"}
    _refusals.check_all_to_all(Config(**alone | deep_ep))
    _refusals.check_all_to_all(
        Config(**alone | exchange, all2all_backend="allgather_reducescatter")
    )
    with pytest.raises(ValueError, match="--all2all-backend deepep_low_latency: use allgather"):
        _refusals.check_all_to_all(Config(**alone | exchange | deep_ep))


@pytest.mark.parametrize("name", ["KimiLinearForCausalLM", "KimiK3ForConditionalGeneration"])
def test_a_model_with_its_own_mla_prefill_is_refused(name):
    _refusals.check_mla_model(["DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration"])
    with pytest.raises(ValueError, match=f"can't serve {name}"):
        _refusals.check_mla_model([name])


def test_an_adapter_for_other_activations_is_refused(tmp_path):
    config = {"auto_mapping": {"fusedops_act_bits": {"*": 16}}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    _refusals.check_adapter(tmp_path, 16)
    with pytest.raises(
        ValueError, match="trained with 16-bit activations, and the folder runs with 4"
    ):
        _refusals.check_adapter(tmp_path, 4)


@pytest.mark.parametrize(
    ("new", "cached", "decodes", "absorbed"),
    [
        ([9], [10**5], 0, 1),
        ([170], [10**5], 0, 1),
        ([171], [10**5], 0, 0),
        ([9], [0], 0, 0),
        ([1, 8, 9, 4000], [5, 0, 10**4, 10**4], 2, 3),
        ([9, 20, 100], [0, 10**4, 0], 0, 2),
    ],
)
def test_mla_absorbs_up_to_the_break_even(new, cached, decodes, absorbed):
    lengths = torch.tensor(new, dtype=torch.int32), torch.tensor(cached, dtype=torch.int32)
    assert (
        count_absorbed(*lengths, decodes, latent_dim=512, nope_dim=128, value_dim=128) == absorbed
    )
