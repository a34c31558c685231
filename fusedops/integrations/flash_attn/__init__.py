"""FlashAttention-2's functions, with its signatures and meanings. Change only the import:

    from fusedops.integrations.flash_attn import flash_attn_func

Dropout raises. `max_seqlen_*` and `num_splits` are accepted and not needed. `deterministic=True`
is our `batch_invariant=True`, whose gradients repeat to the bit.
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
