"""Queues a step on the device, and returns without waiting for it."""

import contextlib
from collections.abc import Collection, Hashable, Iterable
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.engine.model.batch import Batch, PlanKey
from fusedops.engine.model.decoder import Decoder, KvCache
from fusedops.engine.outputs import Logprob
from fusedops.engine.parallel.overlap import split_step
from fusedops.engine.running import sampler
from fusedops.engine.running.graphs import DecodeGraphs, Forward, bucket_of
from fusedops.engine.running.inputs import HostBatch, build_host_batch
from fusedops.engine.running.penalties import penalize, penalty_inputs
from fusedops.engine.running.prompt_logprobs import PromptScorer, Scores
from fusedops.engine.running.staging import HostCopy, StagingBuffer, pack
from fusedops.engine.running.state_cache import StateCache
from fusedops.engine.scheduling.scheduler import Chunk, Sequence
from fusedops.engine.scheduling.states import NO_SLOT, SCRATCH_SLOT, StateCopy
from fusedops.runtime.devices import facts_of
from fusedops.runtime.sizes import clamp

_INTERPRETED_SMS = 2  # it runs programs one after another, so more would only take longer


class PreparedStep(NamedTuple):
    """The result of all the host's work for a step."""

    micro_batches: list[HostBatch]
    logprob_counts: dict[int, int]  # for the rows that ask for logprobs
    filters: sampler.Filters
    staged: StagingBuffer

    @property
    def constants(self) -> Hashable:
        """What its launches depend on, besides the shapes of its inputs."""
        drafts = (draft for batch in self.micro_batches for draft in batch.drafts.values())
        return self.filters, *(draft.constants for draft in drafts)


def prepare_step(
    micro_batches: list[list[Chunk]],
    plan_keys: Collection[PlanKey],
    page_size: int,
    num_sms: int,
    padded_to: int,
    device: torch.device,
) -> PreparedStep:
    """Build a step's inputs, attention plans and sampling table, in one staging buffer."""
    batches = [
        build_host_batch(chunks, plan_keys, page_size, num_sms, padded_to)
        for chunks in micro_batches
    ]
    chunks = list(chain(*micro_batches))
    table, masked = sampler.sampling_table(chunks, padded_to), sampler.masked_tokens(chunks)
    rows, counts = sampler.logprob_requests(table)
    contents = chain(
        *(batch.contents() for batch in batches),
        penalty_inputs(chunks, padded_to),
        ((array, array.shape) for array in (table, masked, rows)),
    )
    logprob_counts = dict(zip(rows.tolist(), counts.tolist(), strict=True))
    return PreparedStep(batches, logprob_counts, sampler.filters_in(table), pack(contents, device))


class LaunchedStep(NamedTuple):
    """A step that the device may still be running."""

    sequences: list[Sequence]  # those that sample a token, in the order of the rows
    logprob_counts: dict[int, int]
    scorer: PromptScorer | None
    results: HostCopy


class StepResults(NamedTuple):
    tokens: list[int]
    logprobs: dict[int, dict[int, Logprob]]  # for the rows that asked for them
    prompt_logprobs: Scores


class ModelRunner:
    """Runs scheduled chunks through the model and the sampler."""

    def __init__(
        self,
        model: Decoder,
        cache: KvCache,
        max_sequences: int,
        uses_graphs: bool,
        overlap_min_tokens: int | None,
        states: StateCache | None = None,
    ) -> None:
        self.states = states
        self.model, self.cache, self.overlap_min_tokens = model, cache, overlap_min_tokens
        self.graphs = DecodeGraphs(model.device, model.tp_group)
        self.graphs.is_enabled = uses_graphs
        layers = zip(model.layers, cache, strict=True)
        paged = [kv for layer, kv in layers if layer.self_attn.cache_shapes]
        self._page_size = paged[0].tensors[0].shape[1]
        pairs = zip(model.paged_blocks, paged, strict=True)
        self._plan_keys = list(dict.fromkeys(block.plan_key(kv) for block, kv in pairs))
        blocks = model.config.layers[-1]
        self._gemms = [shape for block in blocks for shape in block.gemm_shapes(model.shard)]
        self._on_gpu = model.device.type == "cuda"
        self._num_sms = facts_of(model.device).num_sms if self._on_gpu else None
        # So that a prompt's fp32 logits fit in the memory that is kept for sampling.
        self._rows_scored_at_once = clamp(2 * max_sequences, 64, 512)
        # The last step's tokens, which the next step reads before the host has seen them.
        self._last_tokens = torch.zeros(max_sequences, dtype=torch.int32, device=model.device)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk], state_copies: Iterable[StateCopy] = ()) -> LaunchedStep:
        """Queue the copies of states, the step, and the copy of its results to the host."""
        model, device = self.model, self.model.device
        sequences = [sequence for sequence, _, _, is_last in chunks if is_last]
        micro_batches = split_step(chunks, self._gemms, self._num_sms, self.overlap_min_tokens)
        num_tokens = sum([end - start for _, start, end, _ in chunks])
        is_decode = num_tokens == len(sequences) and len(micro_batches) == 1
        bucket = bucket_of(len(chunks)) if is_decode and self.graphs.is_enabled else 0
        scorer = None if is_decode else PromptScorer(chunks, self._rows_scored_at_once)
        num_sms = self._num_sms or _INTERPRETED_SMS
        step = prepare_step(
            micro_batches, self._plan_keys, self._page_size, num_sms, bucket, device
        )

        on_device = torch.cuda.device(device) if self._on_gpu else contextlib.nullcontext()
        with on_device, torch.autocast(device.type, enabled=False):
            if self.states:
                self.states.copy(state_copies)
            # A graph keeps no logits.
            if bucket and not step.logprob_counts:
                bind = partial(self._bind, step)
                trial = partial(self._make_trial, step, sequences[0]) if self.states else None
                tokens = self.graphs.run(step.constants, step.staged, bind, trial)
            else:
                words = step.staged.send(device)
                logits, tokens = self._bind(step, words, scorer)()
            results = [self._last_tokens[: len(sequences)].copy_(tokens[: len(sequences)])]
            if scorer:
                results += scorer.results
            if step.logprob_counts:
                *_, rows = step.staged.unpack(words)
                most = max(step.logprob_counts.values())
                results += sampler.top_logprobs(logits[rows], tokens[rows], most)
            if model.tp_group:
                results.append(model.tp_group.failure_flag)
            return LaunchedStep(sequences, step.logprob_counts, scorer, HostCopy(results))

    def collect(self, step: LaunchedStep) -> StepResults:
        """Wait for a step's tokens, and for the logprobs that were asked for."""
        tokens, *rest = step.results.wait()
        if self.model.tp_group:
            (failure_code,) = rest.pop()
            self.model.tp_group.check(failure_code)
        results = iter(rest)
        prompt_logprobs = step.scorer.collect(results) if step.scorer else []
        logprobs = {
            row: sampler.logprob_entry(tokens[row], count, *values)
            for (row, count), *values in zip(step.logprob_counts.items(), *results, strict=True)
        }
        return StepResults(tokens, logprobs, prompt_logprobs)

    def close(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self.model.device)  # a step may still be in flight
        self.graphs.close()
        self.cache.clear()
        self.states = None
        if self.model.tp_group:
            self.model.tp_group.comm.close()

    def _make_trial(self, step: PreparedStep, first: Sequence, words: Tensor) -> None:
        """Make a decode step advance only a copy of its first sequence's state.

        The KV that it writes is wrong, and the real step then writes the same slots.
        """
        batch = step.micro_batches[0].on_device(step.staged.unpack(words))
        assert self.states is not None
        assert batch.states is not None
        self.states.copy([(first.state_slot, SCRATCH_SLOT)])
        batch.states.decode_slots.fill_(NO_SLOT)[:1].fill_(SCRATCH_SLOT)

    def _bind(
        self, step: PreparedStep, words: Tensor, scorer: PromptScorer | None = None
    ) -> Forward:
        tensors = step.staged.unpack(words)
        batches = [batch.on_device(tensors) for batch in step.micro_batches]
        *penalties, table, masked, _ = tensors
        return partial(self._forward, batches, penalties, table, masked, step.filters, scorer)

    def _forward(
        self,
        batches: list[Batch],
        penalties: list[Tensor],
        sampling_table: Tensor,
        masked: Tensor,
        filters: sampler.Filters,
        scorer: PromptScorer | None,
    ) -> tuple[Tensor, Tensor]:
        model, fill = self.model, self._fill_placeholders
        batches = [batch._replace(token_ids=fill(batch.token_ids)) for batch in batches]
        logits = scorer.run(model, batches, self.cache) if scorer else model(batches, self.cache)
        penalized = penalize(logits, penalties[0], penalties[1], fill) if penalties else logits
        return logits, sampler.sample_tokens(logits, penalized, sampling_table, masked, filters)

    def _fill_placeholders(self, ids: Tensor) -> Tensor:
        # A sequence that has failed still runs one more step, on token 0.
        sampled = self._last_tokens[(~ids).clamp(min=0)].clamp(min=0)
        return ids.where(ids >= 0, sampled)
