"""Runs whole requests through the engine, for `LLM` and the commands."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusedops.engine.core import CLOSED, Engine, despite_interrupt
from fusedops.engine.outputs import RequestOutput
from fusedops.engine.params import SamplingParams
from fusedops.engine.progress import with_progress
from fusedops.engine.requests.chat import Conversation, chat_prompt, is_conversation
from fusedops.engine.requests.completion import Completion
from fusedops.engine.requests.limits import check_call
from fusedops.engine.requests.prompts import Prompt, check_params, make_request

Request = list[Completion]  # the `n` completions of one prompt
# Parameters, or the model's defaults as a function of the prompt's length.
ParamsOrDefaults = SamplingParams | Callable[[int], SamplingParams]


def open_requests(
    engine: Engine,
    request_ids: Sequence[str],
    prompts: Sequence[Prompt],
    params: Sequence[ParamsOrDefaults],
) -> list[Request]:
    """Check and tokenize every request, before any of them is started."""
    check_call(sum(getattr(each, "n", 1) for each in params))
    with engine.lock:
        engine.check_usable()
        limits, checked = engine.limits, []
        num_completions = num_held_tokens = 0
        for request_id, prompt, given in zip(request_ids, prompts, params, strict=True):
            result = make_request(request_id, prompt, limits, engine.tokenizer)
            length = len(result.prompt_token_ids)
            each = given(length) if callable(given) else given
            check_params(request_id, each, limits, engine.vocabulary)
            limits.check_logprobs(f"request {request_id}", length, each)
            num_completions += int(each.n)
            num_held_tokens += int(each.n) * (length + len(each.stop_token_ids or ()))
            check_call(num_completions, num_held_tokens)
            checked.append((result, each))
        if tp_group := engine.model.tp_group:
            tp_group.check_same("requests", [(r.prompt_token_ids, each) for r, each in checked])
        return [engine.open(result, each) for result, each in checked]


def results_in_order(
    engine: Engine, requests: list[Request], shows_progress: bool
) -> Iterator[RequestOutput]:
    """Run the requests together, and yield each result once those before it are finished."""
    shows_progress = shows_progress and engine.model.shard.rank == 0
    completions = [completion for request in requests for completion in request]
    try:
        engine.start(completions)
        for request in (
            with_progress(requests, "Generating", len(requests)) if shows_progress else requests
        ):
            while not request[0].request.finished:
                engine.step()
            _check_not_cut_short(request)
            yield request[0].request
    finally:
        despite_interrupt(engine.abort, completions)


def open_stream(
    engine: Engine, prompt: Prompt | Conversation, params: ParamsOrDefaults
) -> Iterator[str]:
    """Check one prompt or conversation, and return the pieces of its completion's text."""
    if engine.tokenizer is None:
        raise ValueError("the model has no tokenizer, so it has no text to stream: use step")
    given: Any = prompt
    if is_conversation(given):
        given = chat_prompt(engine.tokenizer, engine.limits, given)
    (completions,) = open_requests(engine, ["0"], [given], [params])
    if len(completions) != 1:
        raise ValueError(f"n is {len(completions)}, expected 1 for a stream: use step")
    return _text_pieces(engine, completions[0])


def _text_pieces(engine: Engine, completion: Completion) -> Iterator[str]:
    """Run one completion, and yield its new text after each token."""
    output, num_tokens, num_shown = completion.output, 0, 0
    try:
        engine.start([completion])
        while not output.finish_reason or len(output.token_ids) > num_tokens:
            while len(output.token_ids) == num_tokens and not output.finish_reason:
                engine.step()
            with engine.lock:
                engine.update_text([completion])
                piece = output.text[num_shown:]
                num_tokens, num_shown = len(output.token_ids), len(output.text)
            if piece or not output.error:
                yield piece
        _check_not_cut_short([completion])
        if output.error:
            raise FloatingPointError(output.error)
    finally:
        despite_interrupt(engine.abort, [completion])


def describe_failures(results: Sequence[RequestOutput]) -> str | None:
    """Say in one line how many of the requests failed and why, if any did."""
    errors = {r.request_id: o.error for r in results for o in r.outputs if o.error}
    for request_id, error in errors.items():
        others = f" and {len(errors) - 1} more" if len(errors) > 1 else ""
        return f"request {request_id}{others} failed: {error}"
    return None


def _check_not_cut_short(request: Request) -> None:
    """Nothing but `close` aborts a request that a caller is waiting for."""
    if any(completion.output.finish_reason == "abort" for completion in request):
        raise ValueError(CLOSED)
