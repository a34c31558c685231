"""The attention family's ops, gathered from the modules that define them."""

from fusedops.attention.attention_ops import packed_attention, paged_attention
from fusedops.attention.cache_ops import append_kv, norm_rope_append
from fusedops.attention.merge_ops import merge_attention
from fusedops.attention.mla_ops import mla_attention
from fusedops.attention.plan import AttentionPlan, PlanDraft, draft_plan, plan_attention
from fusedops.attention.rope_ops import rope

__all__ = [
    "AttentionPlan",
    "PlanDraft",
    "append_kv",
    "draft_plan",
    "merge_attention",
    "mla_attention",
    "norm_rope_append",
    "packed_attention",
    "paged_attention",
    "plan_attention",
    "rope",
]
