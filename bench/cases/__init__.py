"""Each family's cases, the most important first."""

from collections.abc import Callable, Iterator

from bench.case import Case, Settings
from bench.cases import (
    attention,
    ceilings,
    comm,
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
    "gemm": gemm.cases,
    "loss": loss.cases,
    "dora": dora.cases,
    "recurrent": recurrent.cases,
    "norm": streaming.norm_cases,
    "activation": streaming.activation_cases,
    "sampling": sampling.cases,
    "comm": comm.cases,
    "training": training.cases,
}
