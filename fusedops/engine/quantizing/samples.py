"""The windows of tokens that a model is calibrated on."""

import random

from fusedops.engine.config import ModelConfig
from fusedops.engine.llm import LLM
from fusedops.engine.params import SamplingParams
from fusedops.runtime.sizes import ceil_div, clamp

WINDOW = 512


def default_count(config: ModelConfig) -> int:
    """Four tokens for each feature of the widest input, or GPTQ fits the samples' accidents."""
    return clamp(ceil_div(4 * max(config.hidden_size, config.intermediate_size), WINDOW), 16, 128)


def spread(windows: list[list[int]], count: int) -> list[list[int]]:
    """Up to `count`, from all over the text."""
    count = min(count, len(windows))
    return [windows[index * len(windows) // count] for index in range(count)]


def generated(llm: LLM, count: int, size: int, seed: int) -> list[list[int]]:
    """The model's own text, each window sampled on from a random token."""
    tokenizer, rng = llm._engine.tokenizer, random.Random(seed)
    opening = [] if tokenizer is None else tokenizer.encode("")
    # Frequent tokens, and so real words, come first in a vocabulary.
    common = range(max(llm._engine.model.config.vocab_size // 4, 1))
    prompts = [[*opening, rng.choice(common)] for _ in range(count)]
    params = SamplingParams(max_tokens=size - len(prompts[0]), ignore_eos=True)
    return [
        each.prompt_token_ids + each.outputs[0].token_ids for each in llm.generate(prompts, params)
    ]
