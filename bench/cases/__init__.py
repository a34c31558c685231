"""Each family's cases, the most important first."""

from collections.abc import Callable, Iterator
from itertools import chain

from bench.case import Case, Settings
from bench.cases import (
    attention,
    ceilings,
    comm,
    decode_gemm,
    dora,
    gemm,
    loss,
    moe,
    recurrent,
    sampling,
    streaming,
    training,
)

CASES: dict[str, Callable[[Settings], Iterator[Case]]] = {
    "ceilings": ceilings.cases,
    "attention": attention.cases,
    "moe": moe.cases,
    "gemm": lambda settings: chain(gemm.cases(settings), decode_gemm.cases(settings)),
    "loss": loss.cases,
    "dora": dora.cases,
    "recurrent": recurrent.cases,
    "norm": streaming.norm_cases,
    "activation": streaming.activation_cases,
    "sampling": sampling.cases,
    "comm": comm.cases,
    "training": training.cases,
}
