"""One MLA layer of a vLLM model.

vLLM puts a step's decodes first, and folds the up-projections into their queries, which
`mla_attention` then takes. For prefill we expand the latents into whole heads, the cached ones a
bounded number at a time. Where that would be wrong or cost more, prefills go the way of decodes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionLayer, CommonAttentionMetadata, MLAAttentionImpl
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.kv_cache_interface import AttentionSpec

from fusedops.attention.checks import MAX_HEAD_DIM, MAX_ROPE_DIM
from fusedops.attention.ops import append_kv, merge_attention, mla_attention, packed_attention
from fusedops.integrations.vllm._mla_costs import count_absorbed
from fusedops.integrations.vllm._refusals import check_mla_model
from fusedops.integrations.vllm._steps import FP8_CACHES, Step, StepBuilder, typed_cache
from fusedops.runtime.checks import check_range

_MAX_DECODE_TOKENS = 8  # up to here a sequence is always absorbed, so that it can be in a graph


class ContextChunk(NamedTuple):
    """Some of the cached keys that come before the prefills' new tokens."""

    pages: Tensor
    offsets: Tensor
    cu_seqlens_k: Tensor


@dataclass
class LatentStep:
    """One step's decodes and prefills. vLLM's MLA layer reads the counts and `decode`."""

    num_actual_tokens: int
    num_decodes: int
    num_prefills: int
    num_decode_tokens: int
    decode: Step | None
    prefill_cu_seqlens: Tensor | None
    context: list[ContextChunk]
    prefill: None = None  # vLLM's own prefill kernels are not used


class LatentStepBuilder(StepBuilder):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(_MAX_DECODE_TOKENS, supports_spec_as_decode=True)
        context = vllm_config.compilation_config.static_forward_context
        layers = [context[name] for name in layer_names]
        self.expands_prefills = all(map(_can_expand, layers))
        self._dims = layers[0].kv_lora_rank, layers[0].qk_nope_head_dim, layers[0].v_head_dim
        # vLLM sets memory aside for so many expanded keys, and we hold a second copy of K.
        self.max_expanded_keys = max(layers[0].chunked_prefill_workspace_size // 2, 1)

    def _build(self, common: CommonAttentionMetadata, for_graph: bool) -> Any:
        lengths = self._host_lengths(common)
        threshold = self.reorder_batch_threshold if self.expands_prefills else common.max_query_len
        decodes, prefills, decode_tokens, _ = split_decodes_and_prefills(common, threshold)
        new = lengths.cu_seqlens_q.diff()
        cached = (lengths.seqlens_k - new).clamp(min=0)
        if prefills:
            decodes = count_absorbed(new, cached, decodes, *self._dims)
            prefills = common.num_reqs - decodes
            # Rows of padding go with the last part.
            decode_tokens = int(new[:decodes].sum()) if prefills else common.num_actual_tokens
        step = LatentStep(
            common.num_actual_tokens, decodes, prefills, decode_tokens, None, None, context=[]
        )
        if decodes:
            step.decode = self._plan(common, lengths, decodes, decode_tokens, for_graph)
        if prefills:
            starts = common.query_start_loc[decodes : common.num_reqs + 1]
            step.prefill_cu_seqlens = starts - decode_tokens
            page_table = common.block_table_tensor[decodes:]
            step.context = self._context_chunks(page_table, cached[decodes:])
        return step

    def _context_chunks(self, page_table: Tensor, cached: Tensor) -> list[ContextChunk]:
        """Lay the sequences' `cached` keys end to end, and cut them into equal chunks."""
        if not (total := int(cached.sum())):
            return []
        cu_seqlens = torch.cat([cached.new_zeros(1), cached.cumsum(0)])
        cu_seqlens = async_tensor_h2d(cu_seqlens, device=page_table.device)
        sequences = torch.repeat_interleave(cu_seqlens.diff(), output_size=total)
        positions = torch.arange(total, device=page_table.device) - cu_seqlens[sequences]
        page_size, size = self.planner.page_size, self.max_expanded_keys
        pages, offsets = page_table[sequences, positions // page_size], positions % page_size
        return [
            ContextChunk(
                pages[first : first + size],
                offsets[first : first + size],
                (cu_seqlens - first).clamp(0, size).int(),
            )
            for first in range(0, total, size)
        ]


def _can_expand(layer: torch.nn.Module) -> bool:
    """Whether `forward_mha` would get all that the layer's keys depend on.

    vLLM adds a LoRA of `kv_b_proj` to the folded projections alone, and gives zeros as the new
    latents of a layer that shares another's cache.
    """
    has_lora = hasattr(layer.kv_b_proj, "apply_mla_absorbed_kv_b_lora")
    return not has_lora and layer.kv_sharing_target_layer_name is None


class LatentAttentionImpl(MLAAttentionImpl):
    supports_pcp = False
    window = None

    def __init__(
        self,
        *,
        num_heads: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        kv_b_proj: torch.nn.Module,
        **_: Any,
    ) -> None:
        check_mla_model(get_current_vllm_config().model_config.architectures)
        check_range("kv_lora_rank", kv_lora_rank, 1, MAX_HEAD_DIM)
        check_range("qk_rope_head_dim", qk_rope_head_dim, 1, MAX_ROPE_DIM)
        self.num_heads, self.num_kv_heads = num_heads, 1
        self.kv_lora_rank, self.head_size = kv_lora_rank, kv_lora_rank + qk_rope_head_dim
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.qk_nope_head_dim, self.kv_b_proj = qk_nope_head_dim, kv_b_proj

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():  # there is no cache yet while vLLM measures its memory
            count, scale = min(len(k_pe), slot_mapping.numel()), self._cache_scale(k_scale)
            append_kv(
                kv_c_normed[:count, None], k_pe[:count], *self._parts(kv_cache[:, :, None]),
                slot_mapping.flatten()[:count], k_scale=scale, v_scale=scale,
            )  # fmt: skip

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentStep,
        layer: AttentionLayer,
    ) -> tuple[Tensor, None]:
        """Decode."""
        step = attn_metadata.decode
        assert step is not None
        q_latent, q_rope = q if isinstance(q, tuple) else q.tensor_split([self.kv_lora_rank], -1)
        out = mla_attention(
            q_latent, q_rope, *self._parts(kv_c_and_k_pe_cache), *step.batch, scale=self.scale,
            causal=True, plan=step.plan_for(None), cache_scale=self._cache_scale(layer._k_scale),
        )  # fmt: skip
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentStep,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """Prefill."""
        starts = attn_metadata.prefill_cu_seqlens
        assert starts is not None
        out, lse = packed_attention(
            q, *self._expand(kv_c_normed, k_pe), starts, causal=True, scale=self.scale,
            return_lse=True,
        )  # fmt: skip
        for chunk in attn_metadata.context:
            latents, ropes = self._parts(kv_c_and_k_pe_cache[chunk.pages, chunk.offsets])
            if (scale := self._cache_scale(k_scale)) is not None:
                latents, ropes = ((x.float() * scale).to(q.dtype) for x in (latents, ropes))
            part = packed_attention(
                q, *self._expand(latents.contiguous(), ropes[:, None]), starts, chunk.cu_seqlens_k,
                causal=False, scale=self.scale, return_lse=True,
            )  # fmt: skip
            out, lse = merge_attention(out, lse, *part)
        output.copy_(out.flatten(1))

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False

    def _expand(self, latents: Tensor, ropes: Tensor) -> tuple[Tensor, Tensor]:
        """K and V of every head, from latents [T, C] and their rotated parts [T, 1, R]."""
        kv = self.kv_b_proj(latents)[0].unflatten(1, (self.num_heads, -1))
        k_nope, v = kv.tensor_split([self.qk_nope_head_dim], dim=2)
        return torch.cat([k_nope, ropes.expand(-1, self.num_heads, -1)], dim=2), v

    def _parts(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the latents and the rotated parts in cache entries [..., C + R]."""
        entries = typed_cache(entries, self.kv_cache_dtype)
        return entries[..., : self.kv_lora_rank], entries[..., self.kv_lora_rank :]

    def _cache_scale(self, k_scale: Tensor) -> Tensor | None:
        return k_scale if self.kv_cache_dtype in FP8_CACHES else None
