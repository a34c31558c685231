"""Registers fusedops with transformers' attention, mask, experts and quantizer registries."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers.auto import (
    AUTO_QUANTIZER_MAPPING,
    register_quantization_config,
    register_quantizer,
)

from fusedops.integrations.transformers import adapters
from fusedops.integrations.transformers.attention import attention_forward
from fusedops.integrations.transformers.experts import experts_forward
from fusedops.integrations.transformers.masks import create_key_flags
from fusedops.integrations.transformers.quantizer import (
    QUANT_METHOD,
    FusedopsConfig,
    FusedopsQuantizer,
)

IMPLEMENTATION = "fusedops"


def register() -> None:
    """Make "fusedops" a valid implementation of attention and experts, and a `quant_method`."""
    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    # Without a mask function, transformers would silently drop the padding mask.
    AttentionMaskInterface.register(IMPLEMENTATION, create_key_flags)
    ExpertsInterface.register(IMPLEMENTATION, experts_forward)
    if QUANT_METHOD not in AUTO_QUANTIZER_MAPPING:  # transformers refuses a second entry
        register_quantization_config(QUANT_METHOD)(FusedopsConfig)
        register_quantizer(QUANT_METHOD)(FusedopsQuantizer)
    adapters.register()
