"""Queues a step on the device, and returns without waiting for it."""

import contextlib
from collections.abc import Hashable
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.engine import sampler
from fusedops.engine.batch import Batch, HostBatch, describe
from fusedops.engine.config import ModelConfig
from fusedops.engine.graphs import Forward, Graphs, bucket_of
from fusedops.engine.model import Decoder, KvCache
from fusedops.engine.outputs import Logprob
from fusedops.engine.scheduler import Chunk, Sequence
from fusedops.engine.split import split_step
from fusedops.engine.transfer import Parcel, Reply, pack
from fusedops.runtime.devices import facts_of

_INTERPRETED_SMS = 2  # it runs programs one after another, so more would only take longer


class Prepared(NamedTuple):
    """All the host's work for a step."""

    parts: list[HostBatch]
    logprob_counts: dict[int, int]
    parcel: Parcel

    @property
    def constants(self) -> Hashable:
        return tuple(draft.constants for part in self.parts for draft in part.drafts.values())


def prepare(
    parts: list[list[Chunk]], config: ModelConfig, page_size: int, num_sms: int,
    padded_to: int, device: torch.device,
) -> Prepared:  # fmt: skip
    batches = [describe(part, config, page_size, num_sms, padded_to) for part in parts]
    settings = sampler.settings_table(list(chain(*parts)), padded_to)
    rows, counts = sampler.logprob_requests(settings)
    contents = chain(
        *(batch.contents() for batch in batches), ((a, a.shape) for a in (settings, rows))
    )
    return Prepared(
        batches, dict(zip(rows.tolist(), counts.tolist(), strict=True)), pack(contents, device)
    )


class Launched(NamedTuple):
    drawing: list[Sequence]
    logprob_counts: dict[int, int]  # for the draws that asked
    reply: Reply


class Runner:
    def __init__(
        self,
        model: Decoder,
        cache: KvCache,
        max_sequences: int,
        uses_graphs: bool,
        overlap_min_tokens: int | None,
    ) -> None:
        self.model, self.cache, self.overlap_min_tokens = model, cache, overlap_min_tokens
        self.graphs = Graphs(model.device, model.team)
        self.graphs.is_enabled = uses_graphs
        self._page_size = cache[0][0].shape[1]
        self._on_gpu = model.device.type == "cuda"
        self._num_sms = facts_of(model.device).num_sms if self._on_gpu else _INTERPRETED_SMS
        # The last step's draws, which the next step reads before the host has seen them.
        self._drawn = torch.zeros(max_sequences, dtype=torch.int32, device=model.device)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk]) -> Launched:
        model, device = self.model, self.model.device
        drawing = [sequence for sequence, _, _, is_last in chunks if is_last]
        parts = split_step(chunks, model.config, device, self.overlap_min_tokens)
        is_decode = (
            sum([end - start for _, start, end, _ in chunks]) == len(drawing) and len(parts) == 1
        )
        bucket = bucket_of(len(chunks)) if is_decode and self.graphs.is_enabled else 0
        step = prepare(parts, model.config, self._page_size, self._num_sms, bucket, device)

        on_device = torch.cuda.device(device) if self._on_gpu else contextlib.nullcontext()
        with on_device, torch.autocast(device.type, enabled=False):
            # A graph keeps no logits.
            if bucket and not step.logprob_counts:
                tokens = self.graphs.run(step.constants, step.parcel, partial(self._bind, step))
            else:
                words = step.parcel.send(device)
                logits, tokens = self._bind(step, words)()
            results = [self._drawn[: len(drawing)].copy_(tokens[: len(drawing)])]
            if step.logprob_counts:
                *_, rows = step.parcel.unpack(words)
                most = max(step.logprob_counts.values())
                results += sampler.top_logprobs(logits[rows], tokens[rows], most)
            if model.team:
                results.append(model.team.failure)
            return Launched(drawing, step.logprob_counts, Reply(results))

    def collect(self, step: Launched) -> tuple[list[int], dict[int, dict[int, Logprob]]]:
        """Wait for a step's tokens, and the log-probabilities of the draws that asked for them."""
        tokens, *rest = step.reply.wait()
        if self.model.team:
            self.model.team.check(*rest.pop())
        reports = {}
        for (row, count), own, rank, values, ids in zip(
            step.logprob_counts.items(), *rest, strict=True
        ):
            reports[row] = {tokens[row]: Logprob(own, rank)}
            reports[row] |= {ids[i]: Logprob(values[i], i + 1) for i in range(count)}
        return tokens, reports

    def close(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self.model.device)  # a step may still be in flight
        self.graphs.close()
        self.cache.clear()
        if self.model.team:
            self.model.team.comm.close()

    def _bind(self, step: Prepared, words: Tensor) -> Forward:
        tensors = step.parcel.unpack(words)
        return partial(self._forward, [part.over(tensors) for part in step.parts], next(tensors))

    def _forward(self, batches: list[Batch], settings: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model([self._with_drawn_tokens(batch) for batch in batches], self.cache)
        return logits, sampler.draw(logits, settings)

    def _with_drawn_tokens(self, batch: Batch) -> Batch:
        ids = batch.token_ids
        return batch._replace(token_ids=ids.where(ids >= 0, self._drawn[(~ids).clamp(min=0)]))
