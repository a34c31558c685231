"""With no tuning, whole models run Hopper's persistent GEMM, after its trial."""

import pytest
import torch

import fusedops
import gpusim
from fusedops import LLM
from fusedops.integrations.transformers import from_quantized
from fusedops.runtime.trials import forced_verdict
from tests.engine.tiny import greedy, random_prompts, save_tiny, tokens_of
from tests.simulated.support import needs_hopper
from tests.support import slow_except

pytestmark = [pytest.mark.simulator, needs_hopper]

SIZES = {"intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 256}


def count_gemms(launches):
    return [launch.kernel for launch in launches].count("persistent_gemm_kernel")


@pytest.mark.parametrize("quantization", slow_except(["w4a4", "w4a16"], "w4a4"))
def test_the_engine_prefills_with_it_in_4_bits(tmp_path, quantization):
    save_tiny(tmp_path, **SIZES)
    prompts, options = random_prompts(140), {"enable_prefix_caching": False, "max_num_seqs": 1}
    with LLM(tmp_path, dtype="bfloat16", quantization=quantization, **options) as llm:
        llm.generate(prompts, greedy(1))  # which holds the trials
        with gpusim.interleaved(seed=0), gpusim.count_launches() as launches:
            tokens = tokens_of(llm.generate(prompts, greedy(1)))
        assert count_gemms(launches) == 4
        with forced_verdict(False):
            assert tokens == tokens_of(llm.generate(prompts, greedy(1)))


@pytest.mark.slow
def test_a_patched_llama_trains_its_adapters_on_it(tmp_path):
    peft = pytest.importorskip("peft")
    save_tiny(tmp_path, num_key_value_heads=4, **SIZES)
    model = from_quantized(tmp_path, format="uint4", dtype=torch.bfloat16).to("cuda")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    fusedops.patch(model)
    tokens = torch.randint(90, (2, 70)).to("cuda")
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step():
        loss = model(tokens, labels=tokens).loss
        return loss, *torch.autograd.grad(loss, adapters)

    step()  # which holds the trial
    with gpusim.interleaved(seed=0), gpusim.count_launches() as launches:
        ours = step()
    assert count_gemms(launches) == 7
    with fusedops.backend("reference"):
        for result, expected in zip(ours, step(), strict=True):
            assert (result - expected).norm() <= 0.05 * expected.norm()
