"""The plug-in for vLLM, which finds it by its entry point. See docs/vllm.md."""

import functools
import importlib.metadata
import logging
import os
from typing import Any

__all__ = ["register"]

_VLLM_VERSION = "0.35.0"
_SAID = "_FUSEDOPS_VLLM_VERSION_WARNED"


@functools.cache  # vLLM may load its plug-ins more than once in a process
def register() -> None:
    """Offer fusedops' attention, experts, norms and quantized folders to vLLM, which calls this.

    Nothing changes until one of them is chosen.
    """
    installed = importlib.metadata.version("vllm")
    if installed.partition("+")[0] != _VLLM_VERSION:
        _say_once(f"fusedops' plug-in is off: it needs vLLM {_VLLM_VERSION}, not {installed}.")
        return
    from vllm.model_executor.layers.quantization import register_quantization_config

    from fusedops.integrations.vllm import _configs, _norms

    _register_backend()
    for config in (_configs.QuantizedFolderConfig, _configs.FloatExpertsConfig):
        register_quantization_config(config.name)(config)
    _norms.register()


@functools.cache
def _register_backend() -> Any:
    """Add FUSEDOPS to vLLM's enum of attention backends, and return the member."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend("FUSEDOPS", f"{__name__}._backend.FusedopsBackend")
    member: Any = AttentionBackendEnum["FUSEDOPS"]
    # A process that vLLM spawns unpickles its config before it loads any plug-in.
    member.__reduce_ex__ = lambda protocol: (_register_backend, ())
    return member


def _say_once(message: str) -> None:
    """vLLM starts several processes, which inherit the environment of the first."""
    if not os.environ.get(_SAID):
        os.environ[_SAID] = "1"
        logging.getLogger("fusedops").warning(message)
