"""Gives the hooks of `patch` to a model that only names "fusedops" as its attention.

Many families pass neither attention nor the mask function their positions, so without the hooks
their packed sequences would mix. transformers has no callback for the choice, so the two methods
that follow it are wrapped.
"""

import functools
from collections import defaultdict
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fusedops.integrations.transformers.attention import is_attention, why_unsupported
from fusedops.integrations.transformers.patching import patch_model, unpatch_model
from fusedops.integrations.transformers.registration import IMPLEMENTATION

_IS_BUILT_WITH_HOOKS = "_fusedops_is_built_with_hooks"


@functools.cache
def register() -> None:
    post_init, choose = PreTrainedModel.post_init, PreTrainedModel.set_attn_implementation

    @functools.wraps(post_init)
    def post_init_with_hooks(self: Any) -> None:
        post_init(self)
        if any(map(_has_our_attention, self.modules())):
            # The inner models were built first, and what they need depends on the outer one.
            for inner in self.modules():
                if vars(inner).pop(_IS_BUILT_WITH_HOOKS, False):
                    unpatch_model(inner)
            add_hooks(self)
            setattr(self, _IS_BUILT_WITH_HOOKS, True)

    @functools.wraps(choose)
    def choose_with_hooks(self: Any, *args: Any, **options: Any) -> None:
        choose(self, *args, **options)
        add_hooks(self)

    PreTrainedModel.post_init = post_init_with_hooks
    PreTrainedModel.set_attn_implementation = choose_with_hooks


def add_hooks(model: nn.Module) -> None:
    """Hook a model that runs our attention, and replace nothing in it."""
    if any(map(_has_our_attention, model.modules())):
        ours = (each for each in filter(is_attention, model.modules()) if not why_unsupported(each))
        is_chosen = all(map(_has_our_attention, ours))
        report = patch_model(model, defaultdict(bool, attention=is_chosen))
        for reason in report.left.values():
            if reason.startswith("padding enters"):
                raise NotImplementedError(
                    f'attn_implementation="fusedops" would change this model\'s results: {reason}. '
                    "Load it with its own attention, and call fusedops.patch"
                )


def _has_our_attention(module: nn.Module) -> bool:
    return getattr(vars(module).get("config"), "_attn_implementation", None) == IMPLEMENTATION
