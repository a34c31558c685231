"""The windows of tokens that a model is calibrated on."""

import random

from transformers import TokenizersBackend

from fusedops.engine.corpus import BLOCK_CHARACTERS, windows_of
from fusedops.engine.llm import LLM, engine_of
from fusedops.engine.model.config import ModelConfig
from fusedops.engine.params import SamplingParams
from fusedops.runtime.sizes import ceil_div, clamp

WINDOW = 512
# Up to this many characters a text is tokenized whole, and spaced by tokens rather than characters.
_SHORT_TEXT = 2**21


def default_count(config: ModelConfig) -> int:
    """Return enough windows for four tokens per unit of the largest K, or GPTQ overfits."""
    largest_k = max(config.hidden_size, *(layer.mlp.row_parallel_k for layer in config.layers))
    return clamp(ceil_div(4 * largest_k, WINDOW), 16, 128)


def from_text(
    text: str, tokenizer: TokenizersBackend | None, count: int, size: int
) -> list[list[int]]:
    """Pick up to `count` windows, evenly spaced over the text."""
    if len(text) <= max(_SHORT_TEXT, count * BLOCK_CHARACTERS):
        windows = list(windows_of(text, tokenizer, size))
        count = min(count, len(windows))
        return [windows[index * len(windows) // count] for index in range(count)]
    starts = (index * len(text) // count for index in range(count))
    windows = [next(windows_of(text, tokenizer, size, start)) for start in starts]
    return [window for window in windows if len(window) == len(windows[0])]


def generated(llm: LLM, count: int, size: int, seed: int) -> list[list[int]]:
    """Sample windows of the model's own text, each starting from a random token."""
    tokenizer, rng = engine_of(llm).tokenizer, random.Random(seed)
    opening = [] if tokenizer is None else tokenizer.encode("")
    # Frequent tokens, and so real words, come first in a vocabulary.
    common = range(max(engine_of(llm).model.config.vocab_size // 4, 1))
    prompts = [[*opening, rng.choice(common)] for _ in range(count)]
    params = SamplingParams(max_tokens=size - len(prompts[0]), ignore_eos=True)
    results = llm.generate(prompts, params)
    for result in results:
        if error := result.outputs[0].error:
            raise FloatingPointError(f"the model can't write calibration text: {error}")
    return [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
