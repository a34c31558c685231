"""The step loop: schedule, run the model, sample, and see who has finished."""

import copy
import random
from dataclasses import dataclass
from typing import Any

import torch

from fusedops.engine.batch import make_batch
from fusedops.engine.model import Decoder, KvCache
from fusedops.engine.outputs import CompletionOutput, Logprob, RequestOutput
from fusedops.engine.params import SamplingParams, stop_strings
from fusedops.engine.sampler import sample, top_logprobs
from fusedops.engine.scheduler import Scheduler, Sequence
from fusedops.engine.split import split_step
from fusedops.engine.text import Detokenizer


@dataclass
class _Completion:
    request: RequestOutput
    output: CompletionOutput
    params: SamplingParams
    rng: random.Random
    detokenizer: Detokenizer | None


class Engine:
    def __init__(
        self,
        model: Decoder,
        cache: KvCache,
        scheduler: Scheduler,
        tokenizer: Any | None,
        max_model_len: int,
        seed: int,
        overlap_min_tokens: int | None,
    ) -> None:
        self.overlap_min_tokens = overlap_min_tokens
        self.model = model
        self.cache = cache
        self.scheduler = scheduler
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self.cache_tokens = scheduler.pool.num_pages * scheduler.pool.page_size
        self._rng = random.Random(seed)
        self._completions: dict[Sequence, _Completion] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._completions)

    def add(self, request: RequestOutput, params: SamplingParams) -> None:
        """Start a checked request. Its outputs fill in as the steps go."""
        params = copy.copy(params)
        prompt = request.prompt_token_ids
        for index in range(params.n):
            output = CompletionOutput(index, logprobs=None if params.logprobs is None else [])
            request.outputs.append(output)
            seed = self._rng.getrandbits(64) if params.seed is None else int(params.seed) + index
            text = None
            if self.tokenizer is not None:
                text = Detokenizer(self.tokenizer, prompt, stop_strings(params))
            sequence = Sequence(list(prompt))
            self._completions[sequence] = _Completion(
                request, output, params, random.Random(seed), text
            )
            self.scheduler.add(sequence)

    def abort_all(self) -> None:
        for sequence in self._completions:
            self.scheduler.remove(sequence)
        self._completions.clear()

    @torch.inference_mode()
    def step(self) -> None:
        chunks = self.scheduler.schedule()
        parts = split_step(chunks, self.model.config, self.model.device, self.overlap_min_tokens)
        batches = [
            make_batch(part, self.scheduler.pool.page_size, self.model.device) for part in parts
        ]
        with torch.autocast(self.model.device.type, enabled=False):
            logits = self.model(batches, self.cache)
        if self.model.team:
            self.model.team.comm.check()
        ready = [chunk.sequence for chunk in chunks if chunk.is_last]
        for chunk in chunks:
            chunk.sequence.num_computed = chunk.end

        completions = [self._completions[sequence] for sequence in ready]
        uniforms = [completion.rng.random() for completion in completions]
        tokens = sample(logits, [completion.params for completion in completions], uniforms)
        for row, (sequence, completion) in enumerate(zip(ready, completions, strict=True)):
            if completion.output.logprobs is not None:
                likeliest = top_logprobs(logits[row], tokens[row], completion.params.logprobs or 0)
                completion.output.logprobs.append(self._with_text(likeliest))
            self._append(sequence, completion, tokens[row])

    def _append(self, sequence: Sequence, completion: _Completion, token: int) -> None:
        output, params, text = completion.output, completion.params, completion.detokenizer
        sequence.tokens.append(token)
        output.token_ids.append(token)
        is_end = token in self.model.config.end_tokens and not params.ignore_eos
        is_stop = is_end or token in (params.stop_token_ids or ())
        is_full = (
            len(output.token_ids) == params.max_tokens
            or len(sequence.tokens) >= self.max_model_len
            or len(sequence.tokens) > self.cache_tokens  # the newest token has no keys yet
        )
        if text is not None:
            if not is_stop:
                text.add(token)
            is_over = is_stop or is_full or text.found_stop
            output.text = text.final_text() if is_over else text.settled_text()
            is_stop |= text.found_stop
        if is_stop or is_full:
            output.finish_reason = "stop" if is_stop else "length"
            self.scheduler.remove(sequence)
            del self._completions[sequence]

    def _with_text(self, logprobs: dict[int, Logprob]) -> dict[int, Logprob]:
        if self.tokenizer is not None:
            for token, entry in logprobs.items():
                entry.decoded_token = self.tokenizer.decode([token])
        return logprobs
