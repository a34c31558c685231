"""The entry in transformers' quantizer registry, which loads a checkpoint's weights packed."""

import contextlib
import copy
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.errors import blame
from fusedops.checkpoints.schemes import reader_for
from fusedops.checkpoints.schemes.native import NativeReader
from fusedops.checkpoints.settings import SIDE_FILES, find_quantization_config
from fusedops.integrations.transformers.quantized_experts import QuantizedExperts
from fusedops.integrations.transformers.quantized_layers import LayerReader, SplitLinear
from fusedops.nn import QuantizedLinear
from fusedops.runtime.checks import check_choice

QUANT_METHOD = NativeReader.quant_method
_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


class FusedopsConfig(QuantizationConfigMixin):
    """One of our folders' `quantization_config`, or from `from_quantized` any under ``scheme``."""

    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings, quant_method=QUANT_METHOD)


class FusedopsQuantizer(HfQuantizer):
    """Reads the quantized layers itself, and leaves the float tensors to transformers."""

    requires_calibration = True  # it quantizes nothing as it loads

    def __init__(self, quantization_config: FusedopsConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        settings = quantization_config.to_dict()
        self._reader = reader_for(settings.get("scheme") or settings)
        self._act_bits = settings.get("act_bits")
        self._renamings: list[WeightRenaming] = []
        self._held: dict[str, dict[str, Tensor]] = {}  # each new module's state, while loading
        self._routers: dict[str, Tensor] = {}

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
        assert self._reader is not None
        paths = list(map(Path, checkpoint_files))
        checkpoint = Checkpoint(paths[0].parent, paths)
        layers = LayerReader(model, checkpoint, self._reader, self._act_bits)
        device = _compute_device(device_map)
        with _plain_defaults():
            for name, module in list(model.named_modules()):
                if (router := layers.router_weight(name, module)) is not None:
                    self._routers[name] = router
                elif (new := layers.replacement(name, module, device)) is not None:
                    self._held[name] = {k: v for k, v in new.state_dict().items() if not v.is_meta}
                    # transformers sizes the device map by it, and then allocates it.
                    model.set_submodule(name, new.to("meta"))
                    for each in new.modules():
                        each._is_hf_initialized = True  # type: ignore[assignment]
        left = _left_to_transformers(model, checkpoint)
        self._check_nothing_is_left(model, checkpoint, left)
        self._rename_experts_tensors(model)
        filled = {_ending(f"{name}.{key}") for name, state in self._held.items() for key in state}
        filled |= {_ending(f"{name}.weight") for name in self._routers}
        model._keys_to_ignore_on_load_missing = {
            *(model._keys_to_ignore_on_load_missing or ()),
            *filled,
        }
        # By their endings, since transformers may have renamed them before it reports them.
        read = {_ending(name) for name in checkpoint if name not in checkpoint.unused}
        if any(isinstance(module, QuantizedExperts) for module in model.modules()):
            read.add(r"experts\.(gate_up|down)_proj")
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *read,
        }
        _check_floats(model, checkpoint, left)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        while self._held:
            name, state = self._held.popitem()
            model.get_submodule(name).load_state_dict(state, strict=False)
        while self._routers:
            name, weight = self._routers.popitem()
            router = model.get_submodule(name)
            router.weight = nn.Parameter(weight.to(router.weight.device))

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for name, module in list(model.named_modules()):
            if isinstance(module, QuantizedExperts):
                model.set_submodule(name, module.dequantized(dtype or model.dtype))
            elif isinstance(module, QuantizedLinear | SplitLinear) and ".parts." not in name:
                model.set_submodule(name, _float_linear(module, dtype or model.dtype))
        model._weight_conversions = None  # so that it is saved under its family's usual names
        return model

    def _check_nothing_is_left(self, model: Any, checkpoint: Checkpoint, left: list[str]) -> None:
        """Refuse a quantized module with no place in the model, whose own would be random."""
        assert self._reader is not None
        endings = tuple(f"{dot}{key}" for key in self._reader.marker_keys for dot in "._")
        for name in left:
            if name.endswith(endings):
                raise ValueError(
                    f"{checkpoint.path_of(name)}: tensor {name} is quantized, and is not in a "
                    f"linear layer or the experts of {type(model).__name__}"
                )

    def _rename_experts_tensors(self, model: Any) -> None:
        """Our folders name the router and the experts' biases alike in every family."""
        if not isinstance(self._reader, NativeReader):
            return
        for name, module in model.named_modules():
            if isinstance(module, QuantizedExperts):
                parent = model.get_submodule(name.rpartition(".")[0])
                block, router = name.split(".")[-2], "gate" if hasattr(parent, "gate") else "router"
                renamed = {
                    rf"mlp\.gate\.{key}": f"{block}.{router}.{key}" for key in ("weight", "bias")
                }
                for projection in ("gate_up_proj", "down_proj"):
                    renamed[rf"experts\.{projection}\.bias"] = f"experts.{projection}_bias"
                self._renamings = [WeightRenaming(old, new) for old, new in renamed.items()]
                return


def load_model(
    model: str | os.PathLike[str], act_bits: int | None, model_class: Any, options: dict[str, Any]
) -> nn.Module:
    """Call `from_pretrained` with the checkpoint's scheme wrapped, for our quantizer to get."""
    check_choice("act_bits", act_bits, (None, 4, 8, 16))
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config = copy.deepcopy(options.pop("config", None)) or AutoConfig.from_pretrained(model, **hub)
    for key in [key for key in options if key != "dtype" and hasattr(config, key)]:
        setattr(config, key, options.pop(key))  # as `from_pretrained` does if it reads the config
    for name in SIDE_FILES:
        cached_file(model, name, _raise_exceptions_for_missing_entries=False, **hub)
    path, scheme = find_quantization_config(
        Path(cached_file(model, "config.json", **hub)).parent, config
    )
    with blame(str(path)):
        if reader_for(scheme) is None:
            raise ValueError("the model isn't quantized; run `fusedops quantize` on it first")
    config.quantization_config = {
        "quant_method": QUANT_METHOD,
        "scheme": scheme,
        "act_bits": act_bits,
    }
    options = {"use_safetensors": True} | options
    return (model_class or AutoModelForCausalLM).from_pretrained(model, config=config, **options)


def _left_to_transformers(model: Any, checkpoint: Checkpoint) -> list[str]:
    """Name the unread tensors, but for parts that the model omits, as DeepSeek's MTP layer."""
    omitted = [*(model._keys_to_ignore_on_load_unexpected or ())]
    if model.get_output_embeddings() is None:
        omitted.append(r"^lm_head\.")
    patterns = list(map(re.compile, omitted))
    return sorted(n for n in checkpoint.unused if not any(each.search(n) for each in patterns))


def _check_floats(model: Any, checkpoint: Checkpoint, names: list[str]) -> None:
    """Under a quantizer, transformers takes any shape, and FP8 without its scales for floats."""
    prefix = "" if model.base_model is not model else f"{model.base_model_prefix}."
    # It may transpose stacked experts as it loads them.
    shapes = {
        prefix + name: parameter.shape
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.is_floating_point() and parameter.ndim <= 2
    }
    for name in names:
        if name in shapes:
            checkpoint.read(name, *shapes[name])
        elif name.endswith(".weight"):  # which it renames, so only the dtype is known
            checkpoint.read(name, *checkpoint.read_unchecked(name).shape)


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


def _float_linear(module: Any, dtype: torch.dtype) -> nn.Linear:
    parts: Any = module.parts if isinstance(module, SplitLinear) else [module]
    linear = nn.Linear(module.in_features, module.out_features, False, device="meta")
    weight = torch.cat([part.weight.dequantize() for part in parts])
    linear.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    if (bias := parts[0].bias) is not None:
        linear.bias = nn.Parameter(
            torch.cat([part.bias for part in parts]).to(dtype), bias.requires_grad
        )
    return linear
