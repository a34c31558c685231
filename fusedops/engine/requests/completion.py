"""One completion of a request: its tokens, its text, and its stop conditions."""

from fusedops.engine.outputs import CompletionOutput, Logprob, RequestOutput
from fusedops.engine.params import SamplingParams, stop_strings
from fusedops.engine.requests.detokenizer import Detokenizer, Vocabulary
from fusedops.engine.requests.stop_strings import StoppableText
from fusedops.engine.scheduling.scheduler import Sequence
from fusedops.engine.scheduling.token_counts import TokenCounts


class Completion:
    """Fills in one `CompletionOutput`, from whose tokens `restart` can rebuild all the rest."""

    def __init__(
        self,
        request: RequestOutput,
        output: CompletionOutput,
        params: SamplingParams,
        sampling_row: bytes,
        penalties: tuple[float, float, float] | None,
        max_length: int,
        end_tokens: frozenset[int],
        vocabulary: Vocabulary | None,
        prompt_logprobs: int | None = None,
    ) -> None:
        """`prompt_logprobs` is the number of top tokens, if this completion scores the prompt."""
        self.request, self.output, self._vocabulary = request, output, vocabulary
        self._prompt = list(request.prompt_token_ids)
        self._min_tokens, self._skips_special = params.min_tokens, params.skip_special_tokens
        self._stop_strings = tuple(stop_strings(params))
        # Each token that ends the completion, and the `stop_reason` that it gives.
        self._stop_tokens: dict[int, int | str | None] = {}
        if vocabulary and self._stop_strings:
            # A special token may be left out of the text, where no search would find it.
            special = vocabulary.special_tokens.items()
            self._stop_tokens |= {i: text for i, text in special if text in self._stop_strings}
        self._stop_tokens |= {int(token): int(token) for token in params.stop_token_ids or ()}
        self._stop_tokens |= dict.fromkeys(() if params.ignore_eos else end_tokens)
        self.sequence = Sequence(
            tokens=[],
            max_length=min(max_length, len(self._prompt) + (params.max_tokens or max_length)),
            sampling_row=sampling_row,
            min_length=len(self._prompt) + params.min_tokens if params.min_tokens else 0,
            stop_tokens=tuple({*self._stop_tokens, *end_tokens}),
            num_to_score=0 if prompt_logprobs is None else len(self._prompt) - 1,
            num_top_logprobs=prompt_logprobs or 0,
            penalties=penalties,
            token_counts=TokenCounts(len(self._prompt)) if penalties else None,
        )
        self.restart()

    def restart(self) -> None:
        """Start over with a new sequence, which has no KV yet."""
        output = self.output
        self.sequence = self.sequence.restarted(self._prompt + output.token_ids)
        self.sequence.num_scored = len(self.request.prompt_logprobs or [None]) - 1
        self._text, self._num_decoded = StoppableText(self._stop_strings), 0
        self._detokenizer = None
        if self._vocabulary is not None:
            self._detokenizer = Detokenizer(self._vocabulary, self._prompt, self._skips_special)
        if output.logprobs is not None:
            del output.logprobs[len(output.token_ids) :]
            steps = zip(output.token_ids, output.logprobs, strict=True)
            output.cumulative_logprob = 0.0
            for token, logprobs in steps:
                output.cumulative_logprob += logprobs[token].logprob
        if output.token_ids:
            self._check_stop()

    def append(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        """Add a sampled token, and set `finish_reason` if it ends the completion."""
        output = self.output
        if logprobs is not None and output.logprobs is not None:
            if self._detokenizer is not None:
                self._decode(len(output.token_ids))
                for candidate, entry in logprobs.items():
                    entry.decoded_token = self._detokenizer.peek(candidate)
            output.logprobs.append(logprobs)
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + logprobs[token].logprob
        self.sequence.tokens[len(self._prompt) + len(output.token_ids)] = token
        output.token_ids.append(token)
        self._check_stop()

    def add_prompt_logprobs(self, entries: list[dict[int, Logprob]]) -> None:
        """Add the entries of the prompt's next tokens."""
        known = self.request.prompt_logprobs
        assert known is not None
        if self._vocabulary is not None:
            before, after = self._prompt[: len(known)], self._prompt[len(known) :]
            detokenizer = Detokenizer(self._vocabulary, before, self._skips_special)
            for token, logprobs in zip(after, entries, strict=False):
                for candidate, entry in logprobs.items():
                    entry.decoded_token = detokenizer.peek(candidate)
                detokenizer.step(token)
        known += entries

    def fail(self, cause: str) -> None:
        """End the completion with what it has so far."""
        self.update_text()
        self.output.error, self.output.finish_reason = cause, "error"

    def update_text(self) -> None:
        """Bring `output.text` up to date. Without stop strings, it is otherwise decoded last."""
        if self.output.finish_reason is None:
            self._decode(len(self.output.token_ids))
            self.output.text = self._text.settled()

    def _check_stop(self) -> None:
        output, count = self.output, len(self.output.token_ids)
        is_stop_token = output.token_ids[-1] in self._stop_tokens
        is_last = is_stop_token or len(self._prompt) + count >= self.sequence.max_length
        if not (is_last or self._stop_strings):
            return
        stop = self._decode(count - is_stop_token)  # a stop token is left out of the text
        if stop is None and is_last and self._detokenizer is not None:
            stop = self._text.append(self._detokenizer.flush(), may_stop=count > self._min_tokens)
        if stop is not None or is_last:
            output.text = self._text.whole()
            output.stop_reason = stop or self._stop_tokens.get(output.token_ids[-1])
            output.finish_reason = "stop" if stop or is_stop_token else "length"

    def _decode(self, count: int) -> str | None:
        """Decode up to the first `count` tokens, and return the stop string that they end in."""
        while self._detokenizer is not None and self._num_decoded < count:
            piece = self._detokenizer.step(self.output.token_ids[self._num_decoded])
            self._num_decoded += 1
            if stop := self._text.append(piece, may_stop=self._num_decoded > self._min_tokens):
                return stop
        return None
