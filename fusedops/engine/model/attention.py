"""The attention block: MHA or GQA over the paged KV cache."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fusedops.attention.ops import append_kv, norm_rope_append, paged_attention, rope
from fusedops.checkpoints.sharding import Modules, Shard, Span, whole
from fusedops.engine.model.assignments import Assignment, Assignments, linear_assignments
from fusedops.engine.model.batch import Batch, LayerCache, PlanKey
from fusedops.engine.model.linear import Activation, Linear, SplitLinear
from fusedops.engine.model.norm import NormSpec, RmsNorm
from fusedops.engine.model.rope import RopeSpec, RopeTable
from fusedops.engine.model.weights import WeightLoader
from fusedops.engine.parallel.group import TpGroup
from fusedops.engine.parallel.overlap import GemmShape
from fusedops.runtime.checks import check_range


def _qkv_layouts(q: Span, kv: Span) -> list[Modules]:
    return [
        {"q_proj": [q], "k_proj": [kv], "v_proj": [kv]},
        {"qkv_proj": [q, kv, kv]},
        {"qk_proj": [q, kv], "v_proj": [kv]},
    ]


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention, before sharding. Ranks divide its heads."""

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec | None  # None is NoPE
    sliding_window: int | None = None  # how many keys a query sees, its own included
    scale: float | None = None  # None is head_dim ** -0.5
    qkv_bias: bool = False
    o_bias: bool = False
    qk_norm: Literal["per_head", "across_heads"] | None = None
    sinks: bool = False
    output_gate: bool = False  # q_proj has a gate's rows after each head's

    def __post_init__(self) -> None:
        if self.num_kv_heads < 1 or self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_key_value_heads is {self.num_kv_heads}, "
                f"which doesn't divide {self.num_heads} attention heads"
            )
        if self.sliding_window is not None:
            check_range("sliding_window", self.sliding_window, 1)

    def tp_obstacle(self, world_size: int) -> str | None:
        """Name the size that `world_size` ranks can't divide, if there is one."""
        if self.num_heads % world_size:
            return f"{self.num_heads} attention heads"
        if self.num_kv_heads % world_size and world_size % self.num_kv_heads:
            return f"{self.num_kv_heads} KV heads"
        return None

    @property
    def row_parallel_k(self) -> int:
        """The K of the projection that ranks split along K."""
        return self.num_heads * self.head_dim

    def q_rows(self, shard: Shard) -> Span:
        """This rank's rows of q_proj."""
        return shard.part(self.num_heads, self.head_dim * (1 + self.output_gate))

    def gemm_shapes(self, shard: Shard) -> list[GemmShape]:
        q, kv = (shard.part(n, self.head_dim).length for n in (self.num_heads, self.num_kv_heads))
        return [(self.q_rows(shard).length + 2 * kv, self.hidden_size), (self.hidden_size, q)]

    def scratch_values(self, shard: Shard, num_tokens: int) -> int:
        """How many intermediate values the block holds at once, at most."""
        return num_tokens * 3 * self.q_rows(shard).length

    def load(self, loader: WeightLoader, layer: str, norm: NormSpec) -> "Attention":
        prefix, shard, hidden = f"{layer}.self_attn", loader.shard, whole(self.hidden_size)
        q, kv = (shard.part(n, self.head_dim) for n in (self.num_heads, self.num_kv_heads))
        layouts = _qkv_layouts(self.q_rows(shard), kv)
        block = Attention(
            self,
            num_heads=q.length // self.head_dim,
            num_kv_heads=kv.length // self.head_dim,
            qkv_proj=loader.linear(prefix, layouts, hidden, self.qkv_bias),
            o_proj=loader.linear(prefix, [{"o_proj": [hidden]}], q, self.o_bias),
            rope_table=loader.rope_table(self.rope) if self.rope else None,
            tp_group=loader.tp_group,
        )
        if self.qk_norm:
            is_per_head, head = self.qk_norm == "per_head", whole(self.head_dim)
            block.q_norm = norm.load(loader, f"{prefix}.q_norm", head if is_per_head else q)
            block.k_norm = norm.load(loader, f"{prefix}.k_norm", head if is_per_head else kv)
        if scales := loader.cache_scales(prefix, shard.part(self.num_kv_heads)):
            block.k_scale, block.v_scale = scales
        if self.sinks:
            heads = shard.part(self.num_heads)
            block.sinks = loader.tensor(f"{prefix}.sinks", heads, dtype=torch.float32)
        return block


@dataclass
class Attention:
    """This rank's heads of one layer's attention. Across ranks its output is a partial sum."""

    spec: AttentionSpec
    num_heads: int
    num_kv_heads: int
    qkv_proj: Linear
    o_proj: Linear
    rope_table: RopeTable | None
    tp_group: TpGroup | None
    q_norm: RmsNorm | None = None
    k_norm: RmsNorm | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None  # [Hkv], for an fp8 cache
    v_scale: Tensor | None = None

    @property
    def input_linear(self) -> Linear:
        return self.qkv_proj

    @property
    def cache_shapes(self) -> list[tuple[int, ...]]:
        """The shape of one token's entry in each of the block's cache tensors: K, then V."""
        return [(self.num_kv_heads, self.spec.head_dim)] * 2

    def plan_key(self, cache: LayerCache) -> PlanKey:
        size, heads = self.spec.sliding_window, (self.num_heads, self.num_kv_heads)
        if size is None:
            return PlanKey(*heads, self.spec.head_dim, None, cache.group)
        return PlanKey(*heads, self.spec.head_dim, (size - 1, 0))

    @property
    def bytes_per_token(self) -> int:
        return self.qkv_proj.nbytes + self.o_proj.nbytes

    def named_weights(self) -> dict[str, Linear | Tensor]:
        """The block's weights, under their names in a quantized folder."""
        weights: dict[str, Linear | Tensor] = {"o_proj": self.o_proj}
        if isinstance(self.qkv_proj, SplitLinear):
            weights["qk_proj"], weights["v_proj"] = self.qkv_proj.parts
        else:
            weights["qkv_proj"] = self.qkv_proj
        if self.q_norm and self.k_norm:
            weights["q_norm.weight"] = self.q_norm.stored_weight
            weights["k_norm.weight"] = self.k_norm.stored_weight
        if self.sinks is not None:
            weights["sinks"] = self.sinks
        return {f"self_attn.{name}": weight for name, weight in weights.items()}

    def assignments(self, layer: str, shard: Shard) -> Assignments:
        """Where each of the block's tensors in a state dict goes."""
        spec, prefix, hidden = self.spec, f"{layer}.self_attn", whole(self.spec.hidden_size)
        q, kv = (shard.part(n, spec.head_dim) for n in (spec.num_heads, spec.num_kv_heads))
        where = linear_assignments(
            self.qkv_proj, prefix, _qkv_layouts(spec.q_rows(shard), kv), hidden, spec.qkv_bias
        )
        where |= linear_assignments(self.o_proj, prefix, [{"o_proj": [hidden]}], q, spec.o_bias)
        if self.q_norm and self.k_norm:
            is_per_head, head = spec.qk_norm == "per_head", whole(spec.head_dim)
            where[f"{prefix}.q_norm.weight"] = self.q_norm.assignment(head if is_per_head else q)
            where[f"{prefix}.k_norm.weight"] = self.k_norm.assignment(head if is_per_head else kv)
        if self.sinks is not None:
            where[f"{prefix}.sinks"] = Assignment([self.sinks], [[shard.part(spec.num_heads)]])
        return where

    def __call__(
        self, x: Activation, batch: Batch, cache: LayerCache, out: Tensor | None
    ) -> Tensor:
        (k_cache, v_cache), key = cache.tensors, self.plan_key(cache)
        heads = self.qkv_proj(x).unflatten(1, (-1, self.spec.head_dim))  # [T, Hq + 2 Hkv, D]
        q, k, v = heads.tensor_split([-2 * self.num_kv_heads, -self.num_kv_heads], dim=1)
        q, gate = (q[:, ::2], q[:, 1::2]) if self.spec.output_gate else (q, None)
        q = self._norm_rope_append(q, k, v, batch, cache)
        attended = paged_attention(
            q, k_cache, v_cache, batch.page_tables[cache.group], batch.cu_seqlens_q,
            batch.seqlens_k, causal=True, plan=batch.plans.get(key), scale=self.spec.scale,
            window=key.window, sinks=self.sinks, k_scale=self.k_scale, v_scale=self.v_scale,
        )  # fmt: skip
        if gate is not None:
            attended *= gate.sigmoid()
        return self.o_proj(attended.flatten(1), out)

    def _norm_rope_append(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: LayerCache
    ) -> Tensor:
        """Apply QK-norm and RoPE, write K and V to the cache, and return the new Q."""
        (k_cache, v_cache), slots, table = cache.tensors, batch.slots[cache.group], self.rope_table
        q_norm, k_norm = self.q_norm, self.k_norm
        if q_norm and k_norm and self.spec.qk_norm == "across_heads":
            q, k = self._norm_across_heads(q, q_norm), self._norm_across_heads(k, k_norm)
            q_norm = k_norm = None
        if table and 2 * table.cos.shape[1] == self.spec.head_dim:
            return norm_rope_append(
                q, k, v, k_cache, v_cache, slots, batch.positions, table.cos, table.sin,
                q_weight=q_norm.weight if q_norm else None,
                k_weight=k_norm.weight if k_norm else None,
                eps=q_norm.spec.eps if q_norm else 0.0, k_scale=self.k_scale, v_scale=self.v_scale,
            )  # fmt: skip
        # The fused kernel rotates whole heads, so partial RoPE and NoPE take separate ops.
        if q_norm and k_norm:
            q, k = q_norm(q), k_norm(k)
        if table:
            q, k = rope(q, k, batch.positions, table.cos, table.sin)
        append_kv(k, v, k_cache, v_cache, slots, k_scale=self.k_scale, v_scale=self.v_scale)
        return q

    def _norm_across_heads(self, heads: Tensor, norm: RmsNorm) -> Tensor:
        x = heads.flatten(1)
        if self.tp_group is None:
            return norm(x).view(heads.shape)
        # Ranks hold equal shares, so the mean of their means is right for replicated KV heads too.
        wide = x.float()
        means = self.tp_group.all_gather_columns(wide.square().mean(1, keepdim=True))
        normed = wide * torch.rsqrt(means.mean(1, keepdim=True) + norm.spec.eps) * norm.weight
        return normed.to(x.dtype).view(heads.shape)
