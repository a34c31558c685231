"""Reads config.json, and finds the quantization scheme that a folder's settings describe."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.folder import read_json

# In an adapter_config.json's `auto_mapping`: the activations' bits that it was trained with.
ADAPTER_ACT_BITS = "fusedops_act_bits"
# In config.json and in that `auto_mapping`: smoothing has rescaled the linear layers' inputs.
FOLDED_SMOOTHING = "fusedops_folded_smoothing"
# Older tools leave config.json alone, and describe their scheme in a file of their own.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
# Lists and modules of these lengths are built before any tensor can contradict them.
_MAX_SIZES = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"), 2**10),
    **dict.fromkeys(("num_mtp_layers", "num_nextn_predict_layers"), 2**10),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 2**12),
    **dict.fromkeys(("num_attention_heads", "head_dim", "qk_rope_head_dim"), 2**12),
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 2**18),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2**12),
    "shared_expert_intermediate_size": 2**18,
    "num_labels": 2**18,
    "vocab_size": 2**22,
}


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the contents of config.json, once its sizes are within their limits."""
    path = folder / "config.json"
    pending = [settings := read_json(path)]
    while pending:
        for name, value in pending.pop().items():
            if isinstance(value, dict) and not name.endswith(("label2id", "id2label")):
                pending.append(value)
            elif isinstance(value, int | float) and value > _MAX_SIZES.get(name, value):
                raise ValueError(f"{path}: {name} is {value}, past its limit of {_MAX_SIZES[name]}")
    return settings


def refuse_adapter(folder: Path) -> None:
    """transformers applies an adapter that lies beside a model, so a loader that can't refuses."""
    if (adapter := folder / "adapter_config.json").exists():
        raise ValueError(
            f"{adapter}: a PEFT or LoRA adapter is not supported; "
            "merge it with PEFT's merge_and_unload, and save that model to a folder of its own"
        )


def find_quantization_config(folder: Path, hf: PreTrainedConfig) -> tuple[Path, Any]:
    """Return the settings of a quantized checkpoint, and their file. Floats have None."""
    configs = hf, hf.get_text_config(decoder=True)
    scheme = next(filter(None, (getattr(c, "quantization_config", None) for c in configs)), None)
    for name, method in _SIDE_FILES.items():
        if not (path := folder / name).is_file():
            continue
        if not scheme:
            return path, {"quant_method": method} | read_json(path)
        if isinstance(scheme, Mapping) and scheme.get("quant_method") == method == "gptq":
            scheme = _with_gptq_version(scheme, path)
    return folder / "config.json", scheme


def _with_gptq_version(scheme: Mapping[str, Any], side_file: Path) -> Mapping[str, Any]:
    """No tensor shows which way asymmetric zero points are stored, so the files must agree."""
    ours, theirs = (
        each.get("checkpoint_format") or each.get("format")
        for each in (scheme, read_json(side_file))
    )
    if ours and theirs and str(ours).lower() != str(theirs).lower():
        raise ValueError(f"{side_file} has checkpoint_format {theirs!r}, and config.json {ours!r}")
    return {**scheme, "checkpoint_format": ours or theirs}


def skip_draft_layers(checkpoint: Checkpoint, hf: PreTrainedConfig) -> None:
    """Pass over the layers for multi-token prediction, which are stored after the others."""
    if not hasattr(hf, "num_mtp_layers"):
        return
    # The config's count can't be trusted: transformers assumes 1, and 0 turns stored layers off.
    for index in itertools.count():
        layer = f"model.layers.{hf.num_hidden_layers + index}"
        is_ordinary = checkpoint.has_module(f"{layer}.input_layernorm")
        is_counted = index < (hf.num_mtp_layers or 0)
        if not (checkpoint.has_module(f"{layer}.eh_proj") or (is_counted and not is_ordinary)):
            return
        checkpoint.skip(layer)
