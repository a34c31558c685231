"""FlashAttention-2's functions, with its signatures and meanings. Change only the import:

    from fusedops.integrations.flash_attn import flash_attn_func

Dropout raises. `max_seqlen_*` and `num_splits` are accepted and not needed. So is `deterministic`,
since the gradients of unpaged keys always are.
"""

from fusedops.integrations.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
