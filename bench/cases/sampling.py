"""The sampler, against the usual way with a sort."""

from collections.abc import Iterator
from functools import partial

from bench.case import Case, Settings
from bench.cases.peers import on_tensors
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import LLAMA_3_8B
from fusedops.sampling import reference
from fusedops.sampling.ops import sample


def cases(settings: Settings) -> Iterator[Case]:
    (model,) = settings.models(LLAMA_3_8B)
    for name, top_k, top_p in (("top-k-and-top-p", 50, 0.9), ("top-p", 0, 0.9)):
        for rows in settings.sizes(1, 16):
            yield Case(
                f"sample/{model.name}/{name}",
                rows,
                partial(Inputs.sampling, rows=rows, vocab=model.vocab, top_k=top_k, top_p=top_p),
                on_tensors(sample),
                {"torch, sorting": on_tensors(reference.sample)},
                nbytes=2 * rows * model.vocab,
            )
