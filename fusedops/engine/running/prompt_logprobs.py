"""Scores a step's prompt tokens, from the same hidden states that the step samples from."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops.engine.model.batch import Batch
from fusedops.engine.model.decoder import Decoder, KvCache
from fusedops.engine.outputs import Logprob
from fusedops.engine.running import sampler
from fusedops.engine.running.staging import pack
from fusedops.engine.scheduling.scheduler import Chunk, Sequence

Scores = list[tuple[Sequence, list[dict[int, Logprob]]]]


class _Run(NamedTuple):
    """Consecutive rows of the step, and the prompt's token after each."""

    sequence: Sequence
    first_row: int
    targets: list[int]


class PromptScorer:
    """One step's share of `prompt_logprobs`. It is false if that is nothing.

    Making it counts those tokens as scored, as scheduling counts them as computed.
    """

    def __init__(self, chunks: list[Chunk], rows_at_once: int) -> None:
        self._rows_at_once = rows_at_once
        self._runs = defaultdict[int, list[_Run]](list)  # by how many top tokens they ask for
        self._sampled_rows: list[int] = []
        self.results: list[Tensor] = []  # four tensors for each key of `_runs`
        num_rows = 0
        for sequence, start, end, is_last in chunks:
            first, stop = sequence.num_scored, min(end, sequence.num_to_score)
            if first < stop:
                targets = sequence.tokens[first + 1 : stop + 1]
                run = _Run(sequence, num_rows + first - start, targets)
                self._runs[sequence.num_top_logprobs].append(run)
                sequence.num_scored = stop
            num_rows += end - start
            if is_last:
                self._sampled_rows.append(num_rows - 1)

    def __bool__(self) -> bool:
        return bool(self._runs)

    def run(self, model: Decoder, batches: list[Batch], cache: KvCache) -> Tensor:
        """Run the model, fill `results`, and return the logits to sample from."""
        arrays = [np.array(self._sampled_rows)]
        for runs in self._runs.values():
            rows = [np.arange(len(run.targets)) + run.first_row for run in runs]
            arrays += np.concatenate(rows), np.concatenate([run.targets for run in runs])
        staged = pack([(array, array.shape) for array in arrays], model.device)
        sampled_rows, *indices = staged.unpack(staged.send(model.device))

        hidden = model.hidden_states([_with_every_row(batch) for batch in batches], cache)
        for count, all_rows, all_targets in zip(
            self._runs, indices[::2], indices[1::2], strict=True
        ):
            pieces = [
                sampler.top_logprobs(model.logits(hidden[some], in_fp32=True), targets, count)
                for some, targets in zip(
                    all_rows.split(self._rows_at_once),
                    all_targets.split(self._rows_at_once),
                    strict=True,
                )
            ]
            self.results += map(torch.cat, zip(*pieces, strict=True))
        return model.logits(hidden[sampled_rows])

    def collect(self, results: Iterator[list]) -> Scores:
        """Turn `results`, once they are on the host, into each sequence's next entries."""
        scores = []
        for count, runs in self._runs.items():
            rows = zip(*islice(results, 4), strict=True)
            for sequence, _, targets in runs:
                entries = [sampler.logprob_entry(token, count, *next(rows)) for token in targets]
                scores.append((sequence, entries))
        return scores


def _with_every_row(batch: Batch) -> Batch:
    ids = batch.token_ids
    return batch._replace(logit_rows=torch.arange(len(ids), device=ids.device))
