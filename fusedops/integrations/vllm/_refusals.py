"""What the plug-in can't do, and refuses by name. vLLM's configs come in, but it isn't imported."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fusedops.checkpoints.folder import read_json
from fusedops.checkpoints.settings import ADAPTER_ACT_BITS

# Under each of these, vLLM's default loader or its dummy one reads the folder.
_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "dummy")
# Their MLA layers run vLLM's own prefill kernels, on metadata that our backend doesn't build.
_OWN_MLA_PREFILL = ("KimiLinear", "KimiK3")


def check_folder_options(config: Any) -> None:
    """vLLM can only discard, move and reload the weights that its own loader put in place."""
    offload, load_format = config.offload_config, config.load_config.load_format
    options = {
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "--weight-transfer-config": config.weight_transfer_config,
        f"--load-format {load_format}": load_format not in _LOAD_FORMATS,
    }
    for option, is_set in options.items():
        if is_set:
            raise ValueError(f"a folder from `fusedops quantize` can't be served with {option}")


def check_folder_model(text_config: Any) -> None:
    """vLLM merges and shards linear attention's projections in ways that we don't follow."""
    if "linear_attention" in (getattr(text_config, "layer_types", None) or ()):
        raise ValueError(
            "vLLM can't serve a folder from `fusedops quantize` whose model has linear attention: "
            "run it with fusedops.LLM, or serve the float model"
        )


def check_all_to_all(ranks: Any) -> None:
    """Only one backend can exchange tokens for experts that aren't among vLLM's own kernels."""
    exchanges = ranks.dp_size > 1 or ranks.sp_size > 1 or ranks.use_all2all_kernels
    if exchanges and ranks.all2all_backend != "allgather_reducescatter":
        raise ValueError(
            f"fusedops' experts can't be used with --all2all-backend {ranks.all2all_backend}: "
            "use allgather_reducescatter"
        )


def check_mla_model(architectures: Iterable[str]) -> None:
    for name in architectures:
        if name.startswith(_OWN_MLA_PREFILL):
            raise ValueError(
                f"the FUSEDOPS attention backend can't serve {name}, whose MLA layers need "
                "vLLM's own prefill kernels: choose another --attention-backend"
            )


def check_adapter(path: Path, act_bits: int) -> None:
    """One model serves all adapters, so it can't follow each one's activation bits."""
    record = (read_json(path / "adapter_config.json").get("auto_mapping") or {}).get(
        ADAPTER_ACT_BITS, {}
    )
    if others := set(record.values()) - {act_bits}:
        raise ValueError(
            f"the adapter {path} was trained with {max(others)}-bit activations, and the folder "
            f"runs with {act_bits}: set act_bits in the folder's config.json"
        )
