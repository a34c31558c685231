"""SmolLM2's decoding on CPU, beside transformers' `generate`. It downloads the model."""

from typing import Any

import pytest
import torch
from transformers import AutoModelForCausalLM

from fusedops import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS = [504, 3575, 282, 4649, 314], 64


@pytest.mark.parametrize("library", ["fusedops", "transformers"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_decode(benchmark: Any, dtype: str, library: str) -> None:
    if library == "fusedops":
        llm = LLM(MODEL, dtype=dtype, device="cpu")
        params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)

        def generate() -> int:
            return len(llm.generate([PROMPT], params)[0].outputs[0].token_ids)
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
        limits = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}

        def generate() -> int:
            return model.generate(torch.tensor([PROMPT]), **limits).shape[1] - len(PROMPT)

    benchmark.group = dtype
    assert benchmark.pedantic(generate, rounds=3, warmup_rounds=1) == TOKENS
