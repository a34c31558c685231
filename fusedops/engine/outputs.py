"""What the engine returns, shaped like vLLM's results."""

from copy import copy
from dataclasses import dataclass, field, replace


@dataclass
class Logprob:
    logprob: float  # of the model's own distribution, before temperature and filters
    rank: int  # 1 is the likeliest
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str = ""  # without special tokens or a stop string; empty if there is no tokenizer
    token_ids: list[int] = field(default_factory=list)  # including a token that stopped it
    finish_reason: str | None = None  # "stop", "length", or "abort"
    logprobs: list[dict[int, Logprob]] | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0  # prompt tokens that were reused from an earlier request

    @property
    def finished(self) -> bool:
        return all(output.finish_reason is not None for output in self.outputs)


def snapshot(result: RequestOutput) -> RequestOutput:
    """Copy a result, so that later steps leave it alone."""
    outputs = [
        replace(output, token_ids=output.token_ids[:], logprobs=copy(output.logprobs))
        for output in result.outputs
    ]
    return replace(result, outputs=outputs)
