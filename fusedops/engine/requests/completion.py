"""One completion of a request: its tokens, its text, and when it stops."""

from collections.abc import Collection
from typing import Any

from fusedops.engine.outputs import CompletionOutput, Logprob, RequestOutput
from fusedops.engine.params import SamplingParams, stop_strings
from fusedops.engine.requests.detokenizer import Detokenizer
from fusedops.engine.scheduling.scheduler import Sequence


class Completion:
    """`output.token_ids` is the truth, from which `restart` rebuilds the rest."""

    def __init__(
        self,
        request: RequestOutput,
        output: CompletionOutput,
        params: SamplingParams,
        sampling_row: bytes,
        max_length: int,
        end_tokens: Collection[int],
        tokenizer: Any | None,
    ) -> None:
        self.request, self.output, self._tokenizer = request, output, tokenizer
        self._prompt = list(request.prompt_token_ids)
        self._stop_strings = tuple(stop_strings(params))
        self._stop_tokens = {
            *(params.stop_token_ids or ()),
            *(() if params.ignore_eos else end_tokens),
        }
        limit = min(max_length, len(self._prompt) + (params.max_tokens or max_length))
        self.sequence = Sequence([], limit, sampling_row)
        self.restart()

    def restart(self) -> None:
        old, output = self.sequence, self.output
        tokens = self._prompt + output.token_ids
        self.sequence = Sequence(
            tokens, old.max_length, old.sampling_row, num_cached=old.num_cached
        )
        self._text = None
        if self._tokenizer is not None:
            self._text = Detokenizer(self._tokenizer, self._prompt, self._stop_strings)
        if output.logprobs is not None:
            del output.logprobs[len(output.token_ids) :]
        for length, token in enumerate(output.token_ids, len(self._prompt) + 1):
            self._read(token, length)

    def append(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        output = self.output
        if logprobs is not None and output.logprobs is not None:
            for each, entry in logprobs.items() if self._tokenizer is not None else ():
                entry.decoded_token = self._tokenizer.decode([each])  # type: ignore[union-attr]
            output.logprobs.append(logprobs)
        place = len(self._prompt) + len(output.token_ids)
        output.token_ids.append(token)
        self.sequence.tokens[place] = token
        self._read(token, place + 1)

    def update_text(self) -> None:
        """Unless this is called, the text is decoded only once it is whole."""
        if self._text is not None and self.output.finish_reason is None:
            self.output.text = self._text.settled_text()

    def _read(self, token: int, length: int) -> None:
        text, is_stop = self._text, token in self._stop_tokens
        if text is not None and not is_stop:
            text.add(token)
            is_stop = text.found_stop
        if is_stop or length >= self.sequence.max_length:
            if text is not None:
                self.output.text = text.final_text()
                is_stop |= text.found_stop
            self.output.finish_reason = "stop" if is_stop else "length"
