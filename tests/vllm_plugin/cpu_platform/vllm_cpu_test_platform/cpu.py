import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

# The CUDA wheel lacks vLLM's CPU extension. Of that, the worker calls only this, for NUMA policy.
_library = torch.library.Library("_C", "FRAGMENT")
_library.define("init_cpu_memory_env(int[] nodes) -> ()")
_library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


class CpuTestPlatform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Honour `--attention-backend` after the backend's checks, as the CUDA platform does."""
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Keep what the CPU platform turns off for the sake of its own MLA kernels."""
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        chunks, budget = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        caches_prefixes = cache.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunks, budget
        cache.enable_prefix_caching = caches_prefixes
