"""Registers fusedops with transformers' attention, mask and experts interfaces."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from fusedops.integrations.transformers.attention import attention_forward
from fusedops.integrations.transformers.experts import experts_forward
from fusedops.integrations.transformers.masks import create_key_flags

IMPLEMENTATION = "fusedops"


def register() -> None:
    """Make "fusedops" a valid `attn_implementation` and `experts_implementation`."""
    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    # Without a mask function, transformers would silently drop the padding mask.
    AttentionMaskInterface.register(IMPLEMENTATION, create_key_flags)
    ExpertsInterface.register(IMPLEMENTATION, experts_forward)
