"""Runs transformers models on fusedops. transformers is imported only when these are called."""

from typing import Any

from fusedops.integrations.transformers.report import PatchReport

__all__ = ["PatchReport", "patch", "register"]


def register() -> None:
    """Let ``attn_implementation`` and ``experts_implementation`` be ``"fusedops"``."""
    from fusedops.integrations.transformers import switch

    switch.register()


def patch(
    model: Any,
    *,
    attention: bool = True,
    experts: bool = True,
    norms: bool = True,
    mlp: bool = True,
) -> PatchReport:
    """Switch a transformers model's attention, experts, norms and MLP activation to fusedops.

    It works in place, also under a PEFT wrapper, and leaves the state dict as it was. A part whose
    maths it doesn't recognise is left alone. An input that it can't honour, such as a custom 4-D
    mask or attention dropout, raises when the model is called.

    Returns:
        What it replaced, and what it left and why. Print it.
    """
    from fusedops.integrations.transformers import switch

    wanted = {"attention": attention, "experts": experts, "norms": norms, "mlp": mlp}
    return switch.patch(model, wanted)
