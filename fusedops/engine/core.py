"""The step loop: schedule, launch, and see who has finished."""

import contextlib
import random
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from fusedops.engine.completion import Completion
from fusedops.engine.outputs import CompletionOutput, RequestOutput
from fusedops.engine.params import SamplingParams
from fusedops.engine.runner import Launched, Runner
from fusedops.engine.sampler import draw_settings
from fusedops.engine.scheduler import Scheduler, Sequence


class Engine:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, tokenizer: Any, max_model_len: int, seed: int
    ) -> None:
        self.runner, self.model, self.scheduler = runner, runner.model, scheduler
        self.tokenizer, self.max_model_len = tokenizer, max_model_len
        self.cache_tokens = scheduler.pool.num_pages * scheduler.pool.page_size
        # With two, the host prepares a step while the device runs the one before.
        self.steps_in_flight = 2 if self.model.device.type == "cuda" else 1
        self.lock = threading.RLock()
        self._rng = random.Random(seed)
        self._in_flight: deque[Launched] = deque()
        self._unfinished: dict[Completion, None] = {}
        self._owners: dict[Sequence, Completion] = {}
        self._is_torn = self._is_busy = False
        self._aborts: deque[Completion] = deque()
        # Those that have gained a token. Whoever reports one takes it out.
        self.advanced: dict[Completion, None] = {}

    def open(self, request: RequestOutput, params: SamplingParams) -> list[Completion]:
        """A checked request's completions, for `start`. Its outputs fill in as the steps go."""
        config, completions = self.model.config, []
        # The newest token has no keys yet.
        max_length = min(self.max_model_len, self.cache_tokens + 1)
        for index in range(params.n):
            output = CompletionOutput(index, logprobs=None if params.logprobs is None else [])
            request.outputs.append(output)
            seed = self._rng.getrandbits(64) if params.seed is None else int(params.seed) + index
            settings = draw_settings(params, seed, config.vocab_size)
            completions.append(
                Completion(
                    request, output, params, settings, max_length, config.end_tokens, self.tokenizer
                )
            )
        return completions

    def start(self, completions: list[Completion]) -> None:
        with self._whole():
            for completion in completions:
                self._unfinished[completion] = None
                self._enqueue(completion)

    def abort(self, completions: list[Completion]) -> None:
        with self.lock:
            self._aborts += completions
            # The garbage collector may close a stream in the middle of a step, which then does it.
            if not self._is_busy:
                with self._whole():
                    pass

    def close(self) -> None:
        """Abort every request, and free the graphs, the KV cache and the communicator."""
        with self.lock:
            self.abort(list(self._unfinished))
            self.runner.close()

    def _apply_aborts(self) -> None:
        while self._aborts:
            completion = self._aborts[0]
            if completion in self._unfinished:
                completion.output.finish_reason = "abort"
                self._retire(completion)
            self.advanced.pop(completion, None)
            self._aborts.popleft()

    def step(self) -> None:
        """See one step through. A token's stop is found a step late, if two are in flight, and
        the token drawn after it is dropped.
        """
        with self._whole():
            while len(self._in_flight) < self.steps_in_flight:
                if not (chunks := self.scheduler.schedule()):
                    break
                self._in_flight.append(self.runner.launch(chunks))
            if self._in_flight:
                self._finish(self._in_flight.popleft())

    def update_text(self, completions: list[Completion]) -> None:
        with self._whole():
            for completion in completions:
                completion.update_text()

    def _finish(self, step: Launched) -> None:
        tokens, logprobs = self.runner.collect(step)
        for row, (sequence, token) in enumerate(zip(step.drawing, tokens, strict=True)):
            if completion := self._owners.get(sequence):
                if completion.output.index == 0:
                    completion.request.num_cached_tokens = sequence.num_cached or 0
                self.advanced[completion] = None
                completion.append(token, logprobs.get(row))
                if completion.output.finish_reason:
                    self._retire(completion)

    def _enqueue(self, completion: Completion) -> None:
        self._owners[completion.sequence] = completion
        self.scheduler.add(completion.sequence)

    def _retire(self, completion: Completion) -> None:
        """A step in flight may still write its pages, but before any step that reuses them."""
        self.scheduler.remove(completion.sequence)
        del self._owners[completion.sequence], self._unfinished[completion]
        if not self._unfinished:
            self._in_flight.clear()

    @contextlib.contextmanager
    def _whole(self) -> Iterator[None]:
        """Ctrl-C can strike between any two lines, of the repair too. So nothing is undone: the
        accounts are drawn up afresh from the tokens that the requests already have.
        """
        with self.lock:
            try:
                self._is_busy = True
                if self._is_torn:
                    self._rebuild()
                self._is_torn = True
                yield
                self._apply_aborts()
                self._is_torn = False
            except BaseException:
                self._rebuild()
                raise
            finally:
                self._is_busy = False

    def _rebuild(self) -> None:
        self.scheduler.clear()
        self._in_flight.clear()
        self._owners.clear()
        for completion in list(self._unfinished):
            completion.restart()
            if completion.output.finish_reason:
                del self._unfinished[completion]
            else:
                self._enqueue(completion)
        self._is_torn = False
