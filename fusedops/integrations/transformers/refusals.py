"""The error for an input that a patched model would otherwise get wrong."""

from typing import NoReturn

import torch
from torch import Tensor

from fusedops.runtime.compat import assert_async

_KEEP_OWN_ATTENTION = (
    "To keep the model's own attention, call fusedops.unpatch(model) and then "
    "fusedops.patch(model, attention=False)"
)
DONT_PACK = "Give each sequence a row of its own"
DONT_SPLIT = "Give each rank whole sequences"


def refuse(what: str, advice: str = _KEEP_OWN_ATTENTION) -> NoReturn:
    """Raise that the model can't honour `what`, and say what to do instead."""
    raise NotImplementedError(_message(what, advice))


def refuse_unless(condition: Tensor, what: str, advice: str = _KEEP_OWN_ATTENTION) -> None:
    """`refuse` on a tensor's value. Compiled code asserts on the device, to keep its graph."""
    if torch.compiler.is_compiling():
        assert_async(condition, _message(what, advice))
    elif not condition:
        refuse(what, advice)


def _message(what: str, advice: str) -> str:
    return f"fusedops can't honour {what}. {advice}"
