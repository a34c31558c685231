"""Turns vLLM's description of a step into the arguments of our attention ops."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from fusedops.attention.ops import AttentionPlan
from fusedops.integrations.vllm._planning import PagedBatch, Planner, Window

FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclass
class Step:
    """What a group of layers shares in one step. vLLM calls it the attention metadata."""

    num_actual_tokens: int
    batch: PagedBatch
    plans: dict[Window, AttentionPlan]
    has_lasting_plans: bool

    def plan_for(self, window: Window) -> AttentionPlan | None:
        """A graph must not capture a plan that later steps won't refresh."""
        is_capturing = self.batch.page_table.is_cuda and torch.cuda.is_current_stream_capturing()
        return None if is_capturing and not self.has_lasting_plans else self.plans[window]


class HostLengths(NamedTuple):
    cu_seqlens_q: Tensor
    seqlens_k: Tensor


class StepBuilder(AttentionMetadataBuilder):
    """Plans each step once, for all the layers of a group."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        impls = [layers[name].impl for name in layer_names]
        self.planner = Planner(
            windows={impl.window for impl in impls},
            num_q_heads=impls[0].num_heads,
            num_kv_heads=impls[0].num_kv_heads,
            head_dim=impls[0].head_size,
            page_size=kv_cache_spec.block_size,
            shares_prefixes=vllm_config.cache_config.enable_prefix_caching,
        )
        # With these, vLLM's host holds only bounds on the lengths.
        self._host_has_lengths = not (
            vllm_config.speculative_config or vllm_config.cache_config.kv_sharing_fast_prefill
        )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        return self._build(common_attn_metadata, for_graph=False)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Step:
        return self._build(common_attn_metadata, for_graph=True)

    def _build(self, common: CommonAttentionMetadata, for_graph: bool) -> Step:
        lengths = self._host_lengths(common)
        return self._plan(common, lengths, common.num_reqs, common.num_actual_tokens, for_graph)

    def _host_lengths(self, common: CommonAttentionMetadata) -> HostLengths:
        if common.causal is not True:
            raise NotImplementedError("the FUSEDOPS attention backend is for causal attention")
        starts, lengths = common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound
        if lengths is None or not self._host_has_lengths:
            with gpu_sync_allowed():
                starts, lengths = common.query_start_loc.cpu(), common.seq_lens.cpu()
        return HostLengths(starts[: common.num_reqs + 1], lengths[: common.num_reqs])

    def _plan(
        self,
        common: CommonAttentionMetadata,
        lengths: HostLengths,
        count: int,
        num_tokens: int,
        for_graph: bool,
    ) -> Step:
        """The step of the first `count` sequences, which take `num_tokens` rows with padding."""
        batch = PagedBatch(
            common.block_table_tensor[:count],
            common.query_start_loc[: count + 1],
            common.seq_lens[:count],
        )
        starts, seqlens_k = lengths.cu_seqlens_q[: count + 1], lengths.seqlens_k[:count]
        plans = self.planner.plan(batch.page_table, starts, seqlens_k, num_tokens, for_graph)
        return Step(num_tokens, batch, plans, self.planner.has_graph(count, num_tokens))


def typed_cache(kv_cache: Tensor, kv_cache_dtype: str) -> Tensor:
    """vLLM holds an fp8 cache as bytes."""
    return kv_cache.view(FP8_CACHES[kv_cache_dtype]) if kv_cache_dtype in FP8_CACHES else kv_cache
