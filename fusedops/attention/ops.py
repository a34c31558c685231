"""What the attention family offers. Each module named here holds one group of ops."""

from fusedops.attention.cache_ops import append_kv, norm_rope_append
from fusedops.attention.paged_ops import paged_attention
from fusedops.attention.rope_ops import rope

__all__ = ["append_kv", "norm_rope_append", "paged_attention", "rope"]
