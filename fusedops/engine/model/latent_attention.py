"""The attention block of DeepSeek-V3: multi-head latent attention (MLA) over a latent cache.

Decode folds the up-projections of K and V into the query and the output, and so reads only the
latents. Long prefill chunks expand the latents into whole heads, which takes fewer FLOPs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.attention.checks import MAX_HEAD_DIM, MAX_ROPE_DIM
from fusedops.attention.ops import append_kv, mla_attention, packed_attention, rope
from fusedops.checkpoints.sharding import Modules, Shard, Span, whole
from fusedops.engine.model.assignments import Assignment, Assignments, linear_assignments
from fusedops.engine.model.batch import MAX_EXPANDED_KEYS, Batch, Expansion, LayerCache, PlanKey
from fusedops.engine.model.linear import Activation, Linear
from fusedops.engine.model.norm import NormSpec, RmsNorm
from fusedops.engine.model.rope import RopeSpec, RopeTable
from fusedops.engine.model.weights import WeightLoader
from fusedops.engine.parallel.overlap import GemmShape
from fusedops.runtime.checks import check_range

_LATENT_NORM = NormSpec(1e-6)  # transformers doesn't give these two norms the config's eps
_EXPANDED_AT_ONCE = 2 * MAX_EXPANDED_KEYS  # keys times heads


@dataclass(frozen=True)
class LatentAttentionSpec:
    """One layer's MLA, before sharding. Ranks divide its heads, and each caches every latent."""

    hidden_size: int
    num_heads: int
    q_rank: int | None  # None projects the queries in one step
    latent_dim: int  # C
    nope_dim: int  # a head's features that are not rotated
    rope_dim: int  # R
    value_dim: int
    rope: RopeSpec
    interleaved_rope: bool
    scale: float
    bias: bool = False  # on the projections from and to the hidden size
    sliding_window: None = None

    def __post_init__(self) -> None:
        check_range("kv_lora_rank", self.latent_dim, 1, MAX_HEAD_DIM)
        check_range("qk_rope_head_dim", self.rope_dim, 2, MAX_ROPE_DIM)
        if self.bias and self.q_rank is None:
            raise ValueError("attention_bias is not supported without a q_lora_rank")

    def tp_obstacle(self, world_size: int) -> str | None:
        """Name the size that `world_size` ranks can't divide, if there is one."""
        return f"{self.num_heads} attention heads" if self.num_heads % world_size else None

    @property
    def row_parallel_k(self) -> int:
        """The K of the projection that ranks split along K."""
        return self.num_heads * self.value_dim

    def gemm_shapes(self, shard: Shard) -> list[GemmShape]:
        q, _, values = self.spans(shard)
        return [(q.length, self.q_rank or self.hidden_size), (self.hidden_size, values.length)]

    def scratch_values(self, shard: Shard, num_tokens: int) -> int:
        """How many intermediate values the block holds at once, at most."""
        entry, head = self.latent_dim + self.rope_dim, self.nope_dim + self.value_dim
        per_head = num_tokens * shard.part(self.num_heads).length * 2 * (entry + head)
        return per_head + _EXPANDED_AT_ONCE * (entry + 2 * head)

    def spans(self, shard: Shard) -> tuple[Span, Span, Span]:
        """This rank's share of the queries, of the keys and values together, and of the values."""
        return (
            shard.part(self.num_heads, self.nope_dim + self.rope_dim),
            shard.part(self.num_heads, self.nope_dim + self.value_dim),
            shard.part(self.num_heads, self.value_dim),
        )

    def input_layouts(self, shard: Shard) -> list[Modules]:
        """The projections of the hidden states, which share one GEMM."""
        name, q = "q_proj", self.spans(shard)[0]
        if self.q_rank is not None:
            name, q = "q_a_proj", whole(self.q_rank)
        entry = whole(self.latent_dim + self.rope_dim)
        return [{name: [q], "kv_a_proj_with_mqa": [entry]}]

    def load(self, loader: WeightLoader, layer: str, norm: NormSpec) -> "LatentAttention":
        prefix, hidden, shard = f"{layer}.self_attn", whole(self.hidden_size), loader.shard
        (q, kv, values), latent = self.spans(shard), whole(self.latent_dim)
        block = LatentAttention(
            self,
            num_heads=shard.part(self.num_heads).length,
            qkv_proj=loader.linear(prefix, self.input_layouts(shard), hidden, self.bias),
            kv_a_layernorm=_LATENT_NORM.load(loader, f"{prefix}.kv_a_layernorm", latent),
            kv_b_proj=loader.float_weight(f"{prefix}.kv_b_proj", kv, latent),
            o_proj=loader.linear(prefix, [{"o_proj": [hidden]}], values, self.bias),
            rope_table=loader.rope_table(self.rope),
        )
        if self.q_rank is not None:
            rank = whole(self.q_rank)
            block.q_a_layernorm = _LATENT_NORM.load(loader, f"{prefix}.q_a_layernorm", rank)
            block.q_b_proj = loader.linear(prefix, [{"q_b_proj": [q]}], rank, has_bias=False)
        if scales := loader.cache_scales(prefix, whole(self.num_heads)):
            # One entry serves as K and V for every head, and the largest scale cuts off the least.
            block.cache_scale = torch.cat(scales).max()
        return block


@dataclass
class LatentAttention:
    """This rank's heads of one layer's MLA. Across ranks its output is a partial sum."""

    spec: LatentAttentionSpec
    num_heads: int
    qkv_proj: Linear  # gives the queries or their latent, then the KV latent, then K's rotated part
    kv_a_layernorm: RmsNorm
    kv_b_proj: Tensor  # [heads * (nope_dim + value_dim), C], in floats, since decode transposes it
    o_proj: Linear
    rope_table: RopeTable
    q_a_layernorm: RmsNorm | None = None
    q_b_proj: Linear | None = None
    cache_scale: Tensor | None = None  # a scalar, for an fp8 cache

    @property
    def input_linear(self) -> Linear:
        return self.qkv_proj

    @property
    def cache_shapes(self) -> list[tuple[int, ...]]:
        """The shape of one token's entry in the cache: its latent, and then its rotated values."""
        return [(self.spec.latent_dim + self.spec.rope_dim,)]

    def plan_key(self, cache: LayerCache) -> PlanKey:
        ((entry_dim,),) = self.cache_shapes
        return PlanKey(self.num_heads, 1, entry_dim, None, cache.group, is_latent=True)

    @property
    def bytes_per_token(self) -> int:
        weights = self.qkv_proj, self.q_b_proj, self.kv_b_proj, self.o_proj
        return sum(weight.nbytes for weight in weights if weight is not None)

    def assignments(self, layer: str, shard: Shard) -> Assignments:
        """Where each of the block's tensors in a state dict goes."""
        spec, prefix, hidden = self.spec, f"{layer}.self_attn", whole(self.spec.hidden_size)
        (q, kv, values), latent = spec.spans(shard), whole(spec.latent_dim)
        where = linear_assignments(
            self.qkv_proj, prefix, spec.input_layouts(shard), hidden, spec.bias
        )
        where |= linear_assignments(self.o_proj, prefix, [{"o_proj": [hidden]}], values, spec.bias)
        where[f"{prefix}.kv_a_layernorm.weight"] = self.kv_a_layernorm.assignment(latent)
        where[f"{prefix}.kv_b_proj.weight"] = Assignment([self.kv_b_proj], [[kv], [latent]])
        if self.q_a_layernorm and self.q_b_proj and spec.q_rank:
            rank = whole(spec.q_rank)
            where[f"{prefix}.q_a_layernorm.weight"] = self.q_a_layernorm.assignment(rank)
            where |= linear_assignments(
                self.q_b_proj, prefix, [{"q_b_proj": [q]}], rank, has_bias=False
            )
        return where

    def __call__(
        self, x: Activation, batch: Batch, cache: LayerCache, out: Tensor | None
    ) -> Tensor:
        q_nope, q_rope = self._project_and_append(x, batch, cache)
        if (expansion := batch.expansion) is None:
            attended = self._absorbed(q_nope, q_rope, batch, cache)
        else:
            attended = self._expanded(torch.cat([q_nope, q_rope], 2), batch, expansion, cache)
            if len(rows := expansion.other_rows):
                others = batch._replace(cu_seqlens_q=expansion.other_cu_seqlens_q, plans={})
                attended[rows] = self._absorbed(q_nope[rows], q_rope[rows], others, cache)
        return self.o_proj(attended.flatten(1), out)

    def _project_and_append(
        self, x: Activation, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        """Write the tokens' entries to the cache, and return the two parts of their queries."""
        spec, projected = self.spec, self.qkv_proj(x)
        entry = [spec.latent_dim, spec.rope_dim]
        q, latent, k_rope = projected.split([projected.shape[1] - sum(entry), *entry], dim=1)
        if self.q_a_layernorm and self.q_b_proj:
            q = self.q_b_proj(self.q_a_layernorm(q))
        q_nope, q_rope = q.unflatten(1, (self.num_heads, -1)).tensor_split([spec.nope_dim], dim=2)
        q_rope, k_rope = rope(
            q_rope, k_rope[:, None], batch.positions, *self.rope_table,
            interleaved=spec.interleaved_rope,
        )  # fmt: skip
        latents, ropes = cache.tensors[0][:, :, None].split(entry, dim=3)
        append_kv(
            self.kv_a_layernorm(latent)[:, None], k_rope, latents, ropes, batch.slots[cache.group],
            k_scale=self.cache_scale, v_scale=self.cache_scale,
        )  # fmt: skip
        return q_nope, q_rope

    def _absorbed(self, q_nope: Tensor, q_rope: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        spec, by_head = self.spec, self.kv_b_proj.unflatten(0, (self.num_heads, -1))
        k_up, v_up = by_head.tensor_split([spec.nope_dim], dim=1)
        latents, ropes = cache.tensors[0].tensor_split([spec.latent_dim], dim=2)
        attended = mla_attention(
            torch.einsum("thn,hnc->thc", q_nope, k_up), q_rope, latents, ropes,
            batch.page_tables[cache.group], batch.cu_seqlens_q, batch.seqlens_k, scale=spec.scale,
            causal=True, plan=batch.plans.get(self.plan_key(cache)), cache_scale=self.cache_scale,
        )  # fmt: skip
        return torch.einsum("thc,hvc->thv", attended, v_up)

    def _expanded(self, q: Tensor, batch: Batch, expansion: Expansion, cache: LayerCache) -> Tensor:
        """Attend with whole heads, a few at a time. The other sequences' rows come out as zeros."""
        spec, by_head = self.spec, self.kv_b_proj.unflatten(0, (self.num_heads, -1))
        entries = cache.tensors[0].flatten(0, 1).index_select(0, expansion.slots).to(q.dtype)
        if self.cache_scale is not None:
            entries *= self.cache_scale
        latents, ropes = entries.tensor_split([spec.latent_dim], dim=1)
        count, parts = max(_EXPANDED_AT_ONCE // len(entries), 1), []
        for heads, up in zip(q.split(count, dim=1), by_head.split(count), strict=True):
            kv = (latents @ up.flatten(0, 1).T).unflatten(1, (len(up), -1))
            k_nope, v = kv.tensor_split([spec.nope_dim], dim=2)
            k = torch.cat([k_nope, ropes[:, None].expand(-1, len(up), -1)], dim=2)
            starts = batch.cu_seqlens_q, expansion.cu_seqlens_k
            parts.append(packed_attention(heads, k, v, *starts, causal=True, scale=spec.scale))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
