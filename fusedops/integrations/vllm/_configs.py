"""The two "quantization methods" through which vLLM gives us its linear and expert layers.

Every vLLM process imports this module, so the layers are imported only once they are chosen.
"""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

if TYPE_CHECKING:
    from fusedops.integrations.vllm._folder import QuantizedFolder


class _Config(QuantizationConfig):
    name: ClassVar[str]

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


class FloatExpertsConfig(_Config):
    """Runs a float model's experts with `fused_moe`. It quantizes nothing.

    vLLM's `--moe-backend` takes no names from plug-ins, and this is its other way in.
    """

    name = "fusedops_experts"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FloatExpertsConfig":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from fusedops.integrations.vllm import _loading
        from fusedops.integrations.vllm._experts import FloatExperts

        _loading.install()
        if isinstance(layer, RoutedExperts):
            return FloatExperts(layer.moe_config)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class QuantizedFolderConfig(_Config):
    """Loads a folder from `fusedops quantize`, whose config.json names this method."""

    name = "fusedops"
    folder: "QuantizedFolder"

    def __init__(self, scheme: dict[str, Any] | None = None) -> None:
        if scheme is None:
            raise ValueError(
                "--quantization fusedops is for a folder that `fusedops quantize` wrote. "
                "To run a float model's experts with fusedops, use --quantization fusedops_experts"
            )
        super().__init__()
        self.scheme = scheme

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QuantizedFolderConfig":
        return cls(config)

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        from fusedops.integrations.vllm._folder import QuantizedFolder

        self.folder = QuantizedFolder(model_name, revision, hf_config, self.scheme)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.config import get_current_vllm_config
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from fusedops.integrations.vllm import _loading
        from fusedops.integrations.vllm._experts import QuantizedExperts
        from fusedops.integrations.vllm._linear import QuantizedLinearMethod
        from fusedops.integrations.vllm._refusals import check_folder_options

        check_folder_options(get_current_vllm_config())
        _loading.install()
        if isinstance(layer, RoutedExperts):
            return QuantizedExperts(layer.moe_config, self.folder, self.folder.stored_name(prefix))
        if not isinstance(layer, LinearBase):
            return None
        modules = self.folder.quantized_parts(prefix)
        return QuantizedLinearMethod(self.folder, modules) if modules else UnquantizedLinearMethod()
