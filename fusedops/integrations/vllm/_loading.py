"""Wraps vLLM's loaders, once one of our "quantization methods" is chosen."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from fusedops.integrations.vllm._folder import QuantizedFolder
from fusedops.integrations.vllm._linear import QuantizedLinearMethod
from fusedops.integrations.vllm._refusals import check_adapter


@functools.cache
def install() -> None:
    _wrap(DefaultModelLoader, "load_weights", _load_weights)
    _wrap(DefaultModelLoader, "track_weights_loading", _track_weights_loading)
    _wrap(DefaultModelLoader, "get_all_weights", _get_all_weights)
    _wrap(WorkerLoRAManager, "_load_adapter", _load_adapter)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: wrapper(method, *args, **options))


def _quantized_layers(model: nn.Module) -> dict[str, QuantizedFolder]:
    methods = {name: getattr(each, "quant_method", None) for name, each in model.named_modules()}
    return {name: m.folder for name, m in methods.items() if isinstance(m, QuantizedLinearMethod)}


def _folder_of(model: nn.Module) -> QuantizedFolder | None:
    return next(iter(_quantized_layers(model).values()), None)


def _load_weights(method: Any, loader: Any, model: nn.Module, model_config: Any) -> None:
    """Under any quantization, vLLM by default stops checking that every weight was loaded."""
    is_ours = model_config.quantization in ("fusedops", "fusedops_experts")
    if is_ours and loader.enable_weights_track is None:
        loader.enable_weights_track = True
    method(loader, model, model_config)


def _track_weights_loading(
    method: Any, loader: Any, model: nn.Module, loaded: set[str] | None, **options: Any
) -> None:
    """A quantized layer reads its bias itself, after this check."""
    if loaded is not None:
        loaded = loaded | {f"{name}.bias" for name in _quantized_layers(model)}
    method(loader, model, loaded, **options)


def _get_all_weights(method: Any, loader: Any, model_config: Any, model: nn.Module) -> Any:
    """vLLM would also read stray safetensors files, which our other loaders never open."""
    if (folder := _folder_of(model)) is None:
        return method(loader, model_config, model)
    loader.counter_before_loading_weights = time.perf_counter()  # for its log
    return folder.float_tensors()


def _load_adapter(method: Any, manager: Any, lora_request: Any) -> Any:
    adapter = method(manager, lora_request)
    if folder := _folder_of(manager._adapter_manager.model):
        path = Path(get_adapter_absolute_path(lora_request.lora_path))
        check_adapter(path, folder.act_bits)
    return adapter
