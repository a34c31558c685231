"""One attention layer of a vLLM model, through `append_kv` and `paged_attention`."""

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionLayer

from fusedops.attention.ops import append_kv, paged_attention
from fusedops.integrations.vllm._steps import FP8_CACHES, Step, typed_cache


class PagedAttentionImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.window = None if sliding_window is None else (sliding_window - 1, 0)
        self.softcap, self.sinks = logits_soft_cap or None, sinks
        # vLLM builds its layers with their device as the default one.
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.tensor(alibi_slopes, dtype=torch.float32)

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
    ) -> None:
        if kv_cache.numel():  # there is no cache yet while vLLM measures its memory
            count = min(len(key), len(slot_mapping))  # either may be padded
            k_scale, v_scale = self._scales(layer)
            append_kv(
                key[:count], value[:count], *self._caches(kv_cache), slot_mapping[:count],
                k_scale=k_scale, v_scale=v_scale,
            )  # fmt: skip

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if (step := attn_metadata) is None:
            return output.zero_()
        k_scale, v_scale = self._scales(layer)
        output[: step.num_actual_tokens] = paged_attention(
            query[: step.num_actual_tokens], *self._caches(kv_cache), *step.batch, causal=True,
            plan=step.plan_for(self.window), scale=self.scale, window=self.window,
            softcap=self.softcap, sinks=self.sinks, alibi_slopes=self.alibi_slopes,
            k_scale=k_scale, v_scale=v_scale,
        )  # fmt: skip
        return output

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of K and V in vLLM's [pages, Hkv, page_size, 2 D]."""
        k, v = typed_cache(kv_cache, self.kv_cache_dtype).transpose(1, 2).chunk(2, dim=3)
        return k, v

    def _scales(self, layer: AttentionLayer) -> tuple[Tensor | None, Tensor | None]:
        is_fp8 = self.kv_cache_dtype in FP8_CACHES
        return (layer._k_scale, layer._v_scale) if is_fp8 else (None, None)
