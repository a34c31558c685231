"""Turns logits into tokens."""

import torch
from torch import Tensor

from fusedops.engine.outputs import Logprob
from fusedops.engine.params import SamplingParams

_GREEDY_BELOW = 1e-5  # as in vLLM


def sample(logits: Tensor, params: list[SamplingParams], uniforms: list[float]) -> list[int]:
    """One token a row. A row's draw depends on its own uniform number alone."""
    tokens = logits.argmax(-1)
    rows = [row for row, each in enumerate(params) if each.temperature >= _GREEDY_BELOW]
    if rows:
        chosen = [params[row] for row in rows]
        tokens[rows] = _draw(logits[rows].float(), chosen, [uniforms[row] for row in rows])
    return tokens.tolist()


def _draw(logits: Tensor, params: list[SamplingParams], uniforms: list[float]) -> Tensor:
    vocab_size = logits.shape[1]
    settings = [
        (
            p.temperature,
            p.min_p,
            min(p.top_k, vocab_size) if p.top_k > 0 else vocab_size,
            p.top_p,
            u,
        )
        for p, u in zip(params, uniforms, strict=True)
    ]
    temperature, min_p, top_k, top_p, uniform = logits.new_tensor(settings).split(1, dim=1)
    ranked, tokens = logits.sort(dim=-1, descending=True, stable=True)
    weights = ((ranked - ranked[:, :1]) / temperature).exp()
    ranks = torch.arange(vocab_size, device=logits.device)
    weights = weights.masked_fill((weights < min_p) | (ranks >= top_k), 0)
    # The kept tokens are a prefix of the ranking, so top-p only shortens the range of the draw.
    cumulative = weights.cumsum(-1)
    last_kept = (cumulative < top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
    picked = (cumulative < uniform * cumulative.gather(1, last_kept)).sum(-1, keepdim=True)
    return tokens.gather(1, picked)[:, 0]


def top_logprobs(logits: Tensor, token: int, count: int) -> dict[int, Logprob]:
    """The sampled token of one row, and the `count` likeliest."""
    logprobs = logits.float().log_softmax(-1)
    values, tokens = logprobs.topk(len(logprobs) if count < 0 else min(count, len(logprobs)))
    result = {token: Logprob(float(logprobs[token]), int((logprobs > logprobs[token]).sum()) + 1)}
    for rank, (other, value) in enumerate(zip(tokens.tolist(), values.tolist(), strict=True), 1):
        result[other] = Logprob(value, rank)
    return result
