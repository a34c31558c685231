"""Lets activation checkpointing keep attention's result, the costliest part of a layer to redo."""

from typing import Any

import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from fusedops.attention import flash_ops  # noqa: F401, it registers the ops


def attention_ops() -> list[Any]:
    """The torch ops behind packed, paged and context-parallel attention's forward pass.

    Their names are private and may change, so a selective checkpointing policy of your own should
    test ``op in fusedops.attention_ops()``.
    """
    names = "_attention", "_planned_attention"
    return [getattr(torch.ops.fusedops, name).default for name in names]


def keep_attention() -> tuple[Any, Any]:
    """A ``context_fn`` for ``torch.utils.checkpoint`` that recomputes everything but attention.

    Pass the function itself, together with ``use_reentrant=False``. Each call of attention then
    keeps its output and its log-sum-exp until backward.
    """
    return create_selective_checkpoint_contexts(attention_ops())
