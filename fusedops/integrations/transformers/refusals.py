"""The error for an input that fusedops attention would otherwise get wrong."""

from typing import NoReturn

import torch
from torch import Tensor

from fusedops.runtime.compat import assert_async


def refuse(what: str) -> NoReturn:
    """Raise that attention can't honour `what`, and say how to keep the model's own."""
    raise NotImplementedError(_message(what))


def refuse_unless(condition: Tensor, what: str) -> None:
    """`refuse` on a tensor's value. Compiled code asserts on the device, to keep its graph."""
    if torch.compiler.is_compiling():
        assert_async(condition, _message(what))
    elif not condition:
        refuse(what)


def _message(what: str) -> str:
    return (
        f"fusedops attention can't honour {what}. To keep the model's own attention, call"
        " fusedops.unpatch(model) and then fusedops.patch(model, attention=False)"
    )
