"""Makes a saved adapter remember what it was trained on: the activations' bits, and any smoothing.

PEFT has no hook for saving or loading, so the methods that do either are wrapped. The record goes
in adapter_config.json under `auto_mapping`, the one free-form field that PEFT reads back.
"""

import functools
import importlib.util
import inspect
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from fusedops.checkpoints.folder import read_json
from fusedops.checkpoints.settings import ADAPTER_ACT_BITS, FOLDED_SMOOTHING
from fusedops.gemm.ops import FrozenWeight, supported_act_bits
from fusedops.integrations.transformers.quantizer import FusedopsQuantizer
from fusedops.runtime.files import write_json

_ANY_LAYER = "*"


@functools.cache
def register() -> None:
    if importlib.util.find_spec("peft") is None:
        return
    from peft import PeftModel

    from fusedops.integrations.transformers.peft import dora, experts

    dora.register()
    experts.register()
    for owner in (PeftModel, PreTrainedModel):
        _follow(owner, "save_pretrained", _record)
        _follow(owner, "load_adapter", _check_smoothing)
        _follow(owner, "load_adapter", _restore_act_bits)


def _follow(owner: type, name: str, after: Callable[[Any, dict[str, Any]], None]) -> None:
    """Run `after` behind each call of this method on a model that has adapters."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **options: Any) -> Any:
        result = method(self, *args, **options)
        if getattr(self, "peft_config", None):
            call = inspect.signature(method).bind(self, *args, **options)
            call.apply_defaults()
            after(self, call.arguments)
        return result

    setattr(owner, name, wrapper)


def _weights(model: Any) -> dict[str, FrozenWeight]:
    """The packed weights, by names that are the same with and without PEFT's wrappers."""
    base = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), model)
    modules = ((name.replace(".base_layer", ""), each) for name, each in base.named_modules())
    return {name: each for name, each in modules if isinstance(each, FrozenWeight)}


def _is_smoothed(model: Any) -> bool:
    return getattr(getattr(model, "config", None), FOLDED_SMOOTHING, False)


def _record(model: Any, arguments: dict[str, Any]) -> None:
    record: dict[str, Any] = {FOLDED_SMOOTHING: True} if _is_smoothed(model) else {}
    if bits := {name: weight.act_bits for name, weight in _weights(model).items()}:
        ((usual, _),) = Counter(bits.values()).most_common(1)
        others = {name: each for name, each in bits.items() if each != usual}
        record[ADAPTER_ACT_BITS] = {_ANY_LAYER: usual} | others
    if not record or not arguments["is_main_process"]:
        return
    folder = Path(arguments["save_directory"])
    names = arguments.get("selected_adapters") or model.peft_config
    for name in names if not isinstance(model, PreTrainedModel) else ["default"]:
        path = (folder if name == "default" else folder / name) / "adapter_config.json"
        if path.is_file():  # under torch.distributed, transformers writes on one rank
            config = read_json(path)
            config["auto_mapping"] = (config.get("auto_mapping") or {}) | record
            write_json(path, config)


def _check_smoothing(model: Any, arguments: dict[str, Any]) -> None:
    config = model.peft_config[arguments["adapter_name"] or "default"]
    was_smoothed = (getattr(config, "auto_mapping", None) or {}).get(FOLDED_SMOOTHING, False)
    if was_smoothed == _is_smoothed(model):
        return
    # An adapter that was saved without `register()` has no record, but names its model.
    if config.base_model_name_or_path != getattr(model, "name_or_path", None):
        raise ValueError(
            f"the adapter was trained on {config.base_model_name_or_path}, and doesn't fit this "
            "model: the nvfp4 recipe has rescaled the layers' inputs in one of the two. "
            "Merge it into its own model, and quantize the result"
        )


def _restore_act_bits(model: Any, arguments: dict[str, Any]) -> None:
    records = {
        name: record
        for name, config in model.peft_config.items()
        if (record := (getattr(config, "auto_mapping", None) or {}).get(ADAPTER_ACT_BITS))
    }
    name, quantizer = arguments["adapter_name"] or "default", getattr(model, "hf_quantizer", None)
    if (record := records.get(name)) is None:
        return
    if not isinstance(quantizer, FusedopsQuantizer):
        _check_other_library(model, min(record.values()))
    elif not quantizer.has_chosen_act_bits:
        if others := [other for other, each in records.items() if each != record]:
            raise ValueError(
                f"adapters {name!r} and {others[0]!r} were trained with different activation "
                "bits: choose one setting, with from_quantized(act_bits=...)"
            )
        for layer, weight in _weights(model).items():
            bits = record.get(layer, record[_ANY_LAYER])
            if bits != weight.act_bits:
                if bits not in supported_act_bits(weight.view()):
                    raise ValueError(
                        f"adapter {name!r} was trained with {bits}-bit activations, which {layer} "
                        "can't run with: choose others, with from_quantized(act_bits=...)"
                    )
                weight.act_bits = bits


def _check_other_library(model: Any, trained_bits: int) -> None:
    """Plain `from_pretrained` gives an NVFP4 folder to compressed-tensors, which keeps its bits."""
    for module in model.modules():
        inputs = getattr(getattr(module, "quantization_scheme", None), "input_activations", None)
        if inputs is not None and inputs.num_bits < trained_bits:
            raise ValueError(
                f"the adapter was trained with {trained_bits}-bit activations, and this model has "
                f"{inputs.num_bits}: load the model with from_quantized"
            )
