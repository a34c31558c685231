"""What the engine returns, shaped like vLLM's results."""

from copy import copy
from dataclasses import dataclass, field, replace


@dataclass
class Logprob:
    """One token's log-probability at one step.

    Attributes:
        logprob: under the model's own distribution, before temperature and filters.
        rank: 1 for the likeliest token.
        decoded_token: the text that the token adds at this step. It is empty for a part of a
            character, and the token that completes the character has all of it.
    """

    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a request's `n` completions.

    Attributes:
        index: its place among them.
        text: without the stop string or token that ended it; empty if there is no tokenizer.
        token_ids: including a token that stopped it.
        finish_reason: ``"stop"``, ``"length"``, ``"abort"`` or ``"error"``; None while it runs.
        logprobs: for each token, if `SamplingParams.logprobs` is set.
        cumulative_logprob: the sum of its tokens' logprobs, if `SamplingParams.logprobs` is set.
        stop_reason: the stop string or stop token id that ended it; None for an end token.
        error: the cause, if `finish_reason` is ``"error"``.
    """

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    stop_reason: int | str | None = None
    error: str | None = None


@dataclass
class RequestOutput:
    """A prompt and its completions.

    Attributes:
        request_id: the id given to `LLM.add_request`, or the prompt's index in `LLM.generate`.
        prompt: the text, if it was given as text.
        prompt_token_ids: the prompt as the model read it.
        outputs: its `n` completions.
        num_cached_tokens: how many prompt tokens came from the prefix cache.
        prompt_logprobs: for each prompt token, if `SamplingParams.prompt_logprobs` is set. The
            first is None.
    """

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None

    @property
    def finished(self) -> bool:
        """Whether all its completions have ended."""
        return all(output.finish_reason is not None for output in self.outputs)


def snapshot(result: RequestOutput) -> RequestOutput:
    """Copy a result, so that later steps leave it alone."""
    outputs = [
        replace(output, token_ids=output.token_ids[:], logprobs=copy(output.logprobs))
        for output in result.outputs
    ]
    return replace(result, outputs=outputs, prompt_logprobs=copy(result.prompt_logprobs))
