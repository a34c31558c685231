"""The entry in transformers' quantizer registry, which loads a checkpoint's weights packed."""

import contextlib
import copy
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.core_model_loading import WeightRenaming
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fusedops.checkpoints.errors import blame
from fusedops.checkpoints.folder import (
    INDEX_FILE,
    files_with_bom,
    open_checkpoint,
    weight_files,
    without_boms,
)
from fusedops.checkpoints.schemes import reader_for
from fusedops.checkpoints.schemes.native import NativeReader
from fusedops.checkpoints.settings import (
    find_quantization_config,
    read_settings,
    skip_draft_layers,
)
from fusedops.checkpoints.source import ModelSource
from fusedops.integrations.transformers.dequantizing_experts import DequantizingExperts
from fusedops.integrations.transformers.quantized_experts import QuantizedExperts
from fusedops.integrations.transformers.quantized_layers import (
    LayerReader,
    QuantizedConv1D,
    SplitLinear,
    loading_class,
)
from fusedops.integrations.transformers.quantized_names import StoredNames, native_renamings
from fusedops.integrations.transformers.rounding import LayerRounder, check_format
from fusedops.nn import QuantizedLinear
from fusedops.runtime.checks import check_choice

QUANT_METHOD = NativeReader.quant_method
_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


class FusedopsConfig(QuantizationConfigMixin):
    """One of our folders' `quantization_config`, or `from_quantized`'s.

    That has the checkpoint's own under ``scheme``, or for floats the format under ``round_to``.
    """

    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings, quant_method=QUANT_METHOD)


class FusedopsQuantizer(HfQuantizer):
    """Reads the quantized layers itself, and leaves the float tensors to transformers."""

    requires_calibration = True  # transformers itself is given nothing to quantize

    def __init__(self, quantization_config: FusedopsConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        settings = quantization_config.to_dict()
        self._format = settings.get("round_to")
        self._reader = None if self._format else reader_for(settings.get("scheme") or settings)
        self._act_bits, self._key_mapping = settings.get("act_bits"), settings.get("key_mapping")
        # Whether the caller of `from_quantized` set them, which no adapter then overrides.
        self.has_chosen_act_bits = "scheme" in settings and self._act_bits is not None
        self._renamings: list[WeightRenaming] = []
        self._held: dict[str, dict[str, Tensor]] = {}  # each new module's state, while loading
        self._routers: dict[str, Tensor] = {}
        self._classes: dict[nn.Module, type] = {}  # of each packed module, once it is loaded
        self._renamed: dict[str, Tensor] = {}  # as meta tensors
        self._ignored: tuple[Any, Any] = None, None  # the model's own patterns, while loading

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"device_map uses {sorted(places)}, and quantized layers can't be offloaded"
            )

    def get_weight_conversions(self) -> list[WeightRenaming]:
        return self._renamings

    def is_serializable(self) -> bool:
        return False  # the weights are frozen, so the folder that they came from is their copy

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def _process_model_before_weight_loading(
        self,
        model: Any,
        checkpoint_files: list[str] | None = None,
        device_map: Any = None,
        **_: Any,
    ) -> None:
        if not checkpoint_files:
            raise ValueError("fusedops reads quantized weights from a folder, not a state_dict")
        if getattr(model.config, "distributed_config", None) is not None:
            raise NotImplementedError("fusedops' quantized layers don't take a tp_plan: use LLM")
        paths = list(map(Path, checkpoint_files))
        checkpoint = open_checkpoint(paths[0].parent, paths)
        skip_draft_layers(checkpoint, model.config)
        if isinstance(self._reader, NativeReader):
            self._renamings = native_renamings(model)
        names = StoredNames(model, checkpoint, self._key_mapping, self._renamings)
        layers: LayerReader | LayerRounder
        if self._reader is None:
            layers = LayerRounder(model, names, self._format, self._act_bits or 16)
        else:
            layers = LayerReader(model, checkpoint, names, self._reader, self._act_bits)
        reader = layers if isinstance(layers, LayerReader) else None
        device = _compute_device(device_map)
        with _plain_defaults():
            for name, module in list(model.named_modules()):
                if reader and (router := reader.router_weight(name, module)) is not None:
                    self._routers[name] = router
                elif (new := layers.replacement(name, module, device)) is not None:
                    self._held[name] = {k: v for k, v in new.state_dict().items() if not v.is_meta}
                    # transformers sizes the device map by it, and then allocates it.
                    model.set_submodule(name, new.to("meta"))
                    for each in new.modules():
                        each._is_hf_initialized = True  # type: ignore[assignment]
                        if isinstance(
                            each, QuantizedLinear | QuantizedExperts | DequantizingExperts
                        ):
                            self._classes[each], each.__class__ = type(each), loading_class(each)
        _untie(model, self._held)
        filled = {f"{name}.{key}" for name, state in self._held.items() for key in state}
        filled |= {f"{name}.weight" for name in self._routers}
        names.check_the_rest(filled | (reader.float_experts if reader else set()))
        self._renamed = {k: v for k, v in model.state_dict().items() if k in names.renamed}
        # transformers is left to report a new head alone.
        self._ignored = (
            model._keys_to_ignore_on_load_missing,
            model._keys_to_ignore_on_load_unexpected,
        )
        model._keys_to_ignore_on_load_missing = {*(self._ignored[0] or ()), *map(_ending, filled)}
        model._keys_to_ignore_on_load_unexpected = {"."}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        model._keys_to_ignore_on_load_missing = self._ignored[0]
        model._keys_to_ignore_on_load_unexpected = self._ignored[1]
        while self._classes:
            layer, own_class = self._classes.popitem()
            layer.__class__ = own_class
        while self._held:
            name, state = self._held.popitem()
            model.get_submodule(name).load_state_dict(state, strict=False)
        while self._routers:
            name, weight = self._routers.popitem()
            router = model.get_submodule(name)
            router.weight = nn.Parameter(weight.to(router.weight.device))
        while self._renamed:
            _finish_renamed(model, *self._renamed.popitem())

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for name, module in list(model.named_modules()):
            if isinstance(module, DequantizingExperts):
                model.set_submodule(name, module.dequantized(dtype or model.dtype))
            elif isinstance(module, QuantizedExperts):
                model.set_submodule(name, experts := module.dequantized(dtype or model.dtype))
                for adapter in _adapters_over(model, name) if experts.is_transposed else ():
                    adapter._did_swap_in_out_features = False  # the weight is now [E, K, N]
            elif isinstance(module, QuantizedLinear | SplitLinear) and ".parts." not in name:
                model.set_submodule(name, _float_linear(module, dtype or model.dtype))
                for adapter in (
                    _adapters_over(model, name) if isinstance(module, QuantizedConv1D) else ()
                ):
                    for each in (adapter, *getattr(adapter, "lora_magnitude_vector", {}).values()):
                        each.fan_in_fan_out = True  # the weight is now [K, N]
        model._weight_conversions = None  # so that it is saved under its family's usual names
        return model


def load_model(
    model: str | os.PathLike[str],
    format: str | None,
    act_bits: int | None,
    model_class: Any,
    options: dict[str, Any],
) -> Any:
    """Call `from_pretrained` with the checkpoint's scheme wrapped, for our quantizer to get."""
    check_choice("act_bits", act_bits, (None, 4, 8, 16))
    if format is not None:
        check_format(format, act_bits or 16)
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    source = ModelSource(model, **hub)
    read_settings(folder := source.folder)
    if (folder / INDEX_FILE).exists():
        weight_files(folder)
    if files_with_bom(folder):
        source.fetch_weights()
    with without_boms(folder) as plain:
        place, hub = (os.path.expanduser(model), hub) if plain == folder else (str(plain), {})
        config = copy.deepcopy(options.pop("config", None)) or AutoConfig.from_pretrained(
            place, trust_remote_code=options.get("trust_remote_code", False), **hub
        )
        for key in [key for key in options if key != "dtype" and hasattr(config, key)]:
            setattr(config, key, options.pop(key))  # as `from_pretrained` does without a config
        path, scheme = find_quantization_config(folder, config)
        with blame(str(path)):
            if (is_float := reader_for(scheme) is None) and format is None:
                raise ValueError(
                    "the model isn't quantized; give format= to round it as it loads, "
                    "or run `fusedops quantize` on it first"
                )
            if format is not None and not is_float:
                raise ValueError("the model is quantized already, so leave format= out")
        config.quantization_config = {
            "quant_method": QUANT_METHOD,
            "scheme": scheme,
            "round_to": format,
            "act_bits": act_bits,
            "key_mapping": options.get("key_mapping"),
        }
        is_vision = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and "vision_config" in config
        model_class = model_class or (
            AutoModelForImageTextToText if is_vision else AutoModelForCausalLM
        )
        options = {"use_safetensors": True} | hub | options
        result = model_class.from_pretrained(place, config=config, **options)
    if plain != folder:  # an adapter will record this name
        loaded = result[0] if isinstance(result, tuple) else result
        loaded.name_or_path = loaded.config.name_or_path = source.name
    return result


def _adapters_over(model: Any, name: str) -> Iterator[Any]:
    """PEFT's layers that wrap this module."""
    while name.endswith(".base_layer"):
        yield model.get_submodule(name := name.removesuffix(".base_layer"))


def _untie(model: Any, replaced: Collection[str]) -> None:
    """As in `LLM`, a head that is stored quantized is used, even if the config ties it."""
    for name in replaced:
        if model.all_tied_weights_keys.pop(f"{name}.weight", None):
            model.config.tie_word_embeddings = False


def _finish_renamed(model: Any, name: str, expected: Tensor) -> None:
    """Under a quantizer, transformers neither checks nor casts a tensor that it has renamed."""
    tensor, dtype = model.get_parameter_or_buffer(name), expected.dtype
    if tensor.shape != expected.shape:
        raise ValueError(
            f"{model.name_or_path}: the tensors for {name} make up the shape {list(tensor.shape)}, "
            f"and config.json implies {list(expected.shape)}"
        )
    if tensor.is_floating_point() and tensor.dtype != dtype:
        keeps_fp32 = any(re.search(each, name) for each in model._get_dtype_plan(dtype))
        tensor.data = tensor.data.to(torch.float32 if keeps_fp32 else dtype)


def _ending(name: str) -> str:
    """A pattern for every tensor that has this one's last two names."""
    return re.escape(".".join(name.split(".")[-2:])) + "$"


def _compute_device(device_map: Any) -> torch.device:
    """The device that the layers will run on, as far as is known before they are placed."""
    if isinstance(device_map, dict):
        place = next(iter(device_map.values()))
        return torch.device("cuda", place) if isinstance(place, int) else torch.device(place)
    return torch.device("cuda" if device_map and torch.cuda.is_available() else "cpu")


@contextlib.contextmanager
def _plain_defaults() -> Iterator[None]:
    """Undo the meta device and the default dtype under which transformers builds a model."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(dtype)


def _float_linear(module: Any, dtype: torch.dtype) -> nn.Module:
    parts: Any = module.parts if isinstance(module, SplitLinear) else [module]
    linear = nn.Linear(module.in_features, module.out_features, False, device="meta")
    weight = torch.cat([part.weight.dequantize() for part in parts])
    if isinstance(module, QuantizedConv1D):
        with torch.device("meta"):
            linear, weight = Conv1D(*weight.shape), weight.T.contiguous()
    linear.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    if (bias := parts[0].bias) is not None:
        linear.bias = nn.Parameter(
            torch.cat([part.bias for part in parts]).to(dtype), bias.requires_grad
        )
    return linear
