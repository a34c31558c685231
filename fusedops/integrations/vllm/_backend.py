"""The attention backend FUSEDOPS: what it tells vLLM that it can do."""

from typing import Any, ClassVar

import torch
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import KVCacheSpec, MLAAttentionSpec

from fusedops.attention.checks import MAX_HEAD_DIM, MAX_ROPE_DIM
from fusedops.integrations.vllm._attention import PagedAttentionImpl
from fusedops.integrations.vllm._latent_attention import LatentAttentionImpl, LatentStepBuilder
from fusedops.integrations.vllm._steps import FP8_CACHES, StepBuilder

_E4M3 = DeviceCapability(8, 9)  # older GPUs can't convert it


# vLLM gives each backend one class of each kind, and one name serves MLA and other layers here.
class _AnyImpl(PagedAttentionImpl):
    def __new__(cls, *args: Any, **options: Any) -> Any:
        if "kv_lora_rank" in options:
            return LatentAttentionImpl(*args, **options)
        return super().__new__(cls)


class _AnyBuilder(StepBuilder):
    def __new__(cls, kv_cache_spec: KVCacheSpec, *args: Any, **options: Any) -> Any:
        if isinstance(kv_cache_spec, MLAAttentionSpec):
            return LatentStepBuilder(kv_cache_spec, *args, **options)
        return super().__new__(cls)


class FusedopsBackend(AttentionBackend):
    """Whatever isn't granted here, vLLM refuses as it starts."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "FUSEDOPS"

    @staticmethod
    def get_impl_cls() -> type:
        return _AnyImpl

    @staticmethod
    def get_builder_cls() -> type:
        return _AnyBuilder

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        """Return the reasons why this backend can't serve a layer."""
        reasons: list[str] = super().validate_configuration(**layer | {"use_mla": False})
        max_head_size = MAX_HEAD_DIM + (MAX_ROPE_DIM if layer["use_mla"] else 0)
        if layer["head_size"] > max_head_size:
            reasons.append(f"head_size above {max_head_size} not supported")
        if layer["use_mla"] and (layer["has_sink"] or layer.get("has_sliding_window")):
            reasons.append("MLA with sinks or a sliding window not supported")
        cache = layer["kv_cache_dtype"]
        if FP8_CACHES.get(cache) == torch.float8_e4m3fn and layer["device_capability"] < _E4M3:
            reasons.append(f"an {cache} KV cache needs sm_89 or newer: use fp8_e5m2")
        return reasons
