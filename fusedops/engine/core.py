"""The engine's step loop: schedule, launch, collect, and retire what has finished."""

import random
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fusedops.engine.model.updating import NamedTensors, WeightUpdate, as_pairs
from fusedops.engine.outputs import CompletionOutput, RequestOutput
from fusedops.engine.params import SamplingParams
from fusedops.engine.requests.completion import Completion
from fusedops.engine.requests.detokenizer import Vocabulary
from fusedops.engine.requests.limits import Limits
from fusedops.engine.running.penalties import penalties_of
from fusedops.engine.running.runner import LaunchedStep, ModelRunner
from fusedops.engine.running.sampler import NON_FINITE, request_seed, sampling_row, top_count
from fusedops.engine.scheduling.scheduler import Scheduler, Sequence

if TYPE_CHECKING:
    from fusedops.engine.loading.opened import OpenedModel

CLOSED = "the LLM is closed: make a new one"


def despite_interrupt(action: Callable[..., None], *arguments: Any) -> None:
    """Run an action that may safely run twice, to its end even if Ctrl-C strikes in it."""
    try:
        action(*arguments)
    except KeyboardInterrupt:
        action(*arguments)
        raise


class Engine:
    """Owns the running requests, and advances them one step at a time."""

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        opened: "OpenedModel",
        max_model_len: int,
        seed: int,
    ) -> None:
        self.runner, self.model, self.scheduler = runner, runner.model, scheduler
        self.tokenizer, self.generation_config = opened.tokenizer, opened.generation_config
        self._is_checkpoint_quantized = opened.reader is not None
        vocab_size = self.model.config.vocab_size
        self.vocabulary = None if self.tokenizer is None else Vocabulary(self.tokenizer, vocab_size)
        self._end_tokens = frozenset(t for t in opened.end_tokens if 0 <= t < vocab_size)
        cache_tokens = scheduler.pool.layout.capacity(scheduler.pool.num_pages)
        self.limits = Limits(max_model_len, cache_tokens, vocab_size)
        # With two, the host prepares a step while the device runs the one before.
        self.steps_in_flight = 2 if self.model.device.type == "cuda" else 1
        self.lock = threading.RLock()
        self._rng = random.Random(str(seed))  # as a number, -1 would give the draws of 1
        self._in_flight: deque[LaunchedStep] = deque()
        self._unfinished: dict[Completion, None] = {}
        self._completion_of: dict[Sequence, Completion] = {}
        self._needs_rebuild = self._is_busy = self.is_closed = self._is_out_of_step = False
        self._half_written: dict[int, str] = {}  # the weights of updates that were cut short
        self._aborts: deque[Completion] = deque()
        # The completions that have gained a token or failed since they were last reported.
        self.advanced: dict[Completion, None] = {}

    def open(self, request: RequestOutput, params: SamplingParams) -> list[Completion]:
        """Make a checked request's completions, for `start`. The steps fill in its outputs."""
        limits, completions = self.limits, []
        # The newest token has no KV yet.
        max_length = min(limits.max_model_len, limits.cache_tokens + 1)
        prompt_logprobs = None
        if params.prompt_logprobs is not None:
            request.prompt_logprobs = [None]  # nothing comes before the first token
            prompt_logprobs = top_count(params.prompt_logprobs, limits.vocab_size)
        if params.seed is None:
            seed = self._rng.getrandbits(128)
        else:
            seed = request_seed(int(params.seed), request.prompt_token_ids)
        for index in range(params.n):
            output = CompletionOutput(index, logprobs=None if params.logprobs is None else [])
            request.outputs.append(output)
            row = sampling_row(params, seed + index, limits.vocab_size)
            completions.append(
                Completion(
                    request, output, params, row, penalties_of(params), max_length,
                    self._end_tokens, self.vocabulary, prompt_logprobs if index == 0 else None,
                )
            )  # fmt: skip
        return completions

    def check_usable(self) -> None:
        """Raise unless the model can give right results."""
        if self.is_closed:
            raise ValueError(CLOSED)
        if self._is_out_of_step:
            raise RuntimeError(
                "an error or Ctrl-C cut a step short, so the ranks may be out of step: "
                "close this LLM, and make a new one on every rank"
            )
        for name in self._half_written.values():
            raise RuntimeError(
                f"load_weights was interrupted, so {name} and the rest of that update may be "
                "partly written: repeat the call"
            )

    def start(self, completions: list[Completion]) -> None:
        def enqueue_all() -> None:
            self.check_usable()
            for completion in completions:
                self._unfinished[completion] = None
                self._enqueue(completion)

        self._change(enqueue_all)

    def abort(self, completions: list[Completion]) -> None:
        with self.lock:
            self._aborts += completions
            # The garbage collector may close a stream in the middle of a step, which then does it.
            if not self._is_busy:
                self._change(lambda: None)

    def close(self) -> None:
        """Abort every request, and free the graphs, the KV cache and the communicator."""
        with self.lock:
            self.is_closed = True
            self.abort(list(self._unfinished))
            self.runner.close()

    def load_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite weights in place, and drop all KV, which the old ones computed."""
        if self._is_checkpoint_quantized:
            raise ValueError(
                "the checkpoint is quantized, so its weights are not a state dict's: "
                "load the float model, with quantization= to round it"
            )
        config = self.model.config
        unused = tuple(f"{name}." for name in (*config.draft_modules, *config.vision_modules))
        pairs = [pair for pair in as_pairs(named_tensors) if not pair[0].startswith(unused)]
        with self.lock:
            if tp_group := self.model.tp_group:
                tp_group.check_same("weights", [(name, tensor.shape) for name, tensor in pairs])
            update = WeightUpdate(self.model, pairs)
            # There is no room for a copy to go back to, so the engine refuses to run meanwhile.
            others = {k: name for k, name in self._half_written.items() if k not in update.names}
            self._half_written = others | update.names
            self._change(self._rebuild)
            update.apply()
            self._half_written = others

    def _apply_aborts(self) -> None:
        while self._aborts:
            completion = self._aborts[0]
            if completion in self._unfinished:
                completion.output.finish_reason = "abort"
                self._retire(completion)
            self.advanced.pop(completion, None)
            self._aborts.popleft()

    def step(self) -> None:
        """Finish one step.

        With two in flight a stop is found one step late, and the token sampled after it is dropped.
        """
        with self.lock:
            self.check_usable()
            # Ctrl-C finds each rank at another line, and they would then add up unrelated sums.
            self._is_out_of_step = self.model.tp_group is not None
            self._change(self._step)
            self._is_out_of_step = False

    def _step(self) -> None:
        while len(self._in_flight) < self.steps_in_flight:
            if not (chunks := self.scheduler.schedule()):
                break
            states = self.scheduler.states
            self._in_flight.append(
                self.runner.launch(chunks, states.take_copies() if states else ())
            )
        if self._in_flight:
            self._finish(self._in_flight.popleft())

    def update_text(self, completions: list[Completion]) -> None:
        def update_all() -> None:
            for completion in completions:
                completion.update_text()

        self._change(update_all)

    def _finish(self, step: LaunchedStep) -> None:
        tokens, logprobs, prompt_logprobs = self.runner.collect(step)
        for sequence, entries in prompt_logprobs:
            if completion := self._completion_of.get(sequence):
                completion.add_prompt_logprobs(entries)
        for row, (sequence, token) in enumerate(zip(step.sequences, tokens, strict=True)):
            if completion := self._completion_of.get(sequence):
                if completion.output.index == 0:
                    completion.request.num_cached_tokens = sequence.num_cached or 0
                if token == NON_FINITE:
                    self._fail_or_retry(completion)
                    continue
                self.advanced[completion] = None
                completion.append(token, logprobs.get(row))
                if completion.output.finish_reason:
                    self._retire(completion)

    def _fail_or_retry(self, completion: Completion) -> None:
        """Handle non-finite logits, without letting one request spoil another.

        Attention multiplies a masked NaN by zero, so a bad token can spoil the KV of the prefix
        before it. A request that took pages from the prefix cache therefore tries again alone.
        """
        sequence = completion.sequence
        self.scheduler.unpublish(sequence)
        if sequence.has_shared_pages:
            self.scheduler.remove(sequence)
            del self._completion_of[sequence]
            sequence.reads_prefix_cache = False
            if sequence.num_to_score:
                completion.request.prompt_logprobs = [None]
            completion.restart()
            self._enqueue(completion)
        else:
            self.advanced[completion] = None
            completion.fail(self.model.describe_non_finite())
            self._retire(completion)

    def _enqueue(self, completion: Completion) -> None:
        self._completion_of[completion.sequence] = completion
        self.scheduler.add(completion.sequence)

    def _retire(self, completion: Completion) -> None:
        """Free a completion's pages. A step in flight writes them before any that reuses them."""
        self.scheduler.remove(completion.sequence)
        del self._completion_of[completion.sequence], self._unfinished[completion]
        if not self._unfinished:
            self._in_flight.clear()

    def _change(self, change: Callable[[], None]) -> None:
        """Make a change to the engine's state, guarded against errors and Ctrl-C.

        Ctrl-C can strike between any two lines, of the repair too. So nothing is undone: the
        scheduler's state is rebuilt from the tokens that the requests already have. A context
        manager wouldn't do, since Ctrl-C can also leave one entered.
        """
        with self.lock:
            try:
                self._is_busy = True
                if self._needs_rebuild:
                    self._rebuild()
                self._needs_rebuild = True
                change()
                self._apply_aborts()
                self._needs_rebuild = self._is_busy = False
            except BaseException:
                try:
                    self._rebuild()
                    self._needs_rebuild = False
                finally:
                    self._is_busy = False
                raise

    def _rebuild(self) -> None:
        self.scheduler.clear()
        self._in_flight.clear()
        self._completion_of.clear()
        for completion in list(self._unfinished):
            completion.restart()
            if completion.output.finish_reason:
                del self._unfinished[completion]
            else:
                self._enqueue(completion)
