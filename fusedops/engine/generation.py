"""Runs whole requests through the engine, for `LLM` and the commands."""

import contextlib
from collections.abc import Iterator, Sequence

from fusedops.engine.core import Engine
from fusedops.engine.outputs import RequestOutput
from fusedops.engine.params import SamplingParams
from fusedops.engine.progress import with_progress
from fusedops.engine.requests.completion import Completion
from fusedops.engine.requests.prompts import Prompt, check_params, make_request

Request = list[Completion]  # the `n` completions of one prompt


def open_requests(
    engine: Engine,
    request_ids: Sequence[str],
    prompts: Sequence[Prompt],
    params: Sequence[SamplingParams],
) -> list[Request]:
    """Check and tokenize every request, before any of them is started."""
    with engine.lock:
        results = []
        for request_id, prompt, each in zip(request_ids, prompts, params, strict=True):
            check_params(request_id, each, engine.limits, engine.vocabulary)
            results.append(make_request(request_id, prompt, engine.limits, engine.tokenizer))
        if tp_group := engine.model.tp_group:
            tp_group.check_same("requests", ([each.prompt_token_ids for each in results], params))
        return [engine.open(result, each) for result, each in zip(results, params, strict=True)]


def results_in_order(
    engine: Engine, requests: list[Request], shows_progress: bool
) -> Iterator[RequestOutput]:
    """Run the requests together, and yield each result once those before it are finished."""
    shows_progress = shows_progress and engine.model.shard.rank == 0
    with _running(engine, [completion for request in requests for completion in request]):
        for first, *_ in (
            with_progress(requests, "Generating", len(requests)) if shows_progress else requests
        ):
            while not first.request.finished:
                engine.step()
            yield first.request


def text_pieces(engine: Engine, completion: Completion) -> Iterator[str]:
    """Run one completion, and yield its new text after each token."""
    with _running(engine, [completion]):
        output, num_tokens, num_shown = completion.output, 0, 0
        while not output.finish_reason or len(output.token_ids) > num_tokens:
            while len(output.token_ids) == num_tokens and not output.finish_reason:
                engine.step()
            with engine.lock:
                engine.update_text([completion])
                piece = output.text[num_shown:]
                num_tokens, num_shown = len(output.token_ids), len(output.text)
            if piece or not output.error:
                yield piece
        if output.error:
            raise FloatingPointError(output.error)


def describe_failures(results: Sequence[RequestOutput]) -> str | None:
    """Say in one line how many of the requests failed and why, if any did."""
    errors = {r.request_id: o.error for r in results for o in r.outputs if o.error}
    for request_id, error in errors.items():
        others = f" and {len(errors) - 1} more" if len(errors) > 1 else ""
        return f"request {request_id}{others} failed: {error}"
    return None


@contextlib.contextmanager
def _running(engine: Engine, completions: list[Completion]) -> Iterator[None]:
    try:
        engine.start(completions)
        yield
    finally:
        engine.abort(completions)
