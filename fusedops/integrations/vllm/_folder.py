"""A folder from `fusedops quantize`, as the layers of a vLLM model find their weights in it.

vLLM loads the float tensors, and each quantized layer reads its own.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.folder import files_with_bom, open_checkpoint
from fusedops.checkpoints.schemes.native import NativeReader
from fusedops.checkpoints.settings import read_settings, refuse_adapter, skip_draft_layers
from fusedops.checkpoints.sharding import Span, take_spans, total_size
from fusedops.checkpoints.source import ModelSource
from fusedops.gemm.ops import QuantizedWeight
from fusedops.integrations.vllm._refusals import check_folder_model

_STORED_ROUTER = ".mlp.gate."
_VLLM_ROUTERS = {
    "mixtral": ".block_sparse_moe.gate.",
    "granitemoe": ".block_sparse_moe.gate.",
    "gpt_oss": ".mlp.router.",
}
_STORED_BLOCKS = {".attn.": ".self_attn.", ".block_sparse_moe.": ".mlp."}
# From the names in a transformers model to the folder's.
_STORED_NAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router\.": ".gate.",
    r"\.[qkv]_proj\.": ".qkv_proj.",
    r"\.(gate|up)_proj\.": ".gate_up_proj.",
    r"(\.experts\.\w+_proj)$": r"\1.weight",
    r"(\.experts\.\w+_proj)_bias$": r"\1.bias",
}


class QuantizedFolder:
    """It holds no open file, since vLLM sends it to other processes."""

    def __init__(
        self, model: str, revision: str | None, config: PreTrainedConfig, scheme: Mapping[str, Any]
    ) -> None:
        check_folder_model(config.get_text_config())
        self._reader = NativeReader(scheme)
        self._model, self._revision, self.act_bits = model, revision, self._reader.act_bits
        self._router = _VLLM_ROUTERS.get(config.model_type, _STORED_ROUTER)
        self._path: Path | None = None
        checkpoint = self._open()
        self._check_files()
        self._modules = {name.rpartition(".")[0] for name in checkpoint}
        self._quantized = {m for m in self._modules if self._reader.is_quantized(checkpoint, m)}
        self._floats = self._account_for_tensors(checkpoint, config)

    def stored_name(self, prefix: str) -> str:
        """The folder's name for a module of vLLM's."""
        name = f"{prefix}.".replace(self._router, _STORED_ROUTER)
        for theirs, ours in _STORED_BLOCKS.items():
            name = name.replace(theirs, ours)
        return name.removesuffix(".")

    def quantized_parts(self, prefix: str) -> list[str]:
        """The modules that make up a linear layer along N, or none if it is stored in floats."""
        name = self.stored_name(prefix)
        if not (parts := self._parts(name)) and name not in self._modules:
            raise ValueError(f"{self._model} has no weights for vLLM's layer {prefix}")
        return parts

    def float_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that vLLM should load, under the names that it expects."""
        checkpoint = self._open()
        for name, stored in sorted(self._floats.items()):
            yield name.replace(_STORED_ROUTER, self._router), checkpoint.read_unchecked(stored)

    def weight(self, module: str, n: Sequence[Span], k: Span) -> QuantizedWeight:
        return self._reader.read_one(self._open(), module, n, k)

    def experts(self, module: str, count: int, n: Sequence[Span], k: Span) -> QuantizedWeight:
        return self._reader.read_stacked(self._open(), module, count, n, k)

    def bias(self, module: str, n: Sequence[Span], *experts: int) -> Tensor:
        stored = self._open().read(f"{module}.bias", *experts, total_size(n))
        return torch.cat(take_spans(stored, n, -1), -1)

    def check_no_bias(self, module: str) -> None:
        """For some families, vLLM's layers lack a bias that transformers' have."""
        checkpoint, name = self._open(), f"{module}.bias"
        if name in checkpoint and checkpoint.read_unchecked(name).any():
            checkpoint.fail(name, "has no place in vLLM's model of this family")

    def _parts(self, module: str) -> list[str]:
        if module in self._quantized:
            return [module]
        parts = [module.replace("qkv_proj", part) for part in ("qk_proj", "v_proj")]
        return parts if self._quantized.intersection(parts) else []

    def _check_files(self) -> None:
        assert self._path is not None
        refuse_adapter(self._path)
        read_settings(self._path)
        for path in files_with_bom(self._path):
            raise ValueError(f"{path} starts with a byte order mark, which vLLM would misread")

    def _account_for_tensors(
        self, checkpoint: Checkpoint, config: PreTrainedConfig
    ) -> dict[str, str]:
        """Refuse a tensor that is missing or left over, and map each float to its stored name.

        vLLM passes over some of either kind, so transformers' model says which there must be.
        """
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        tied, floats = model.all_tied_weights_keys, {}
        # A tied checkpoint may keep its one table under the head's name.
        stored_heads = {table: head for head, table in tied.items() if head in checkpoint}
        for name, tensor in model.state_dict().items():
            for theirs, ours in _STORED_NAMES.items():
                name = re.sub(theirs, ours, name)
            module, _, key = name.rpartition(".")
            if parts := self._parts(module):
                keys = self._reader.marker_keys if key == "weight" else (key,)
                for stored in (f"{part}.{each}" for part in parts for each in keys):
                    checkpoint.read_unchecked(stored)  # its layer checks the rest
                if f"{module}.weight" in checkpoint:
                    checkpoint.read(f"{module}.weight", 0, dtypes=[torch.uint8])  # the tripwire
            elif name in checkpoint or name not in tied:
                floats[name] = name if name in checkpoint else stored_heads.get(name, name)
                checkpoint.read(floats[name], *tensor.shape)
        skip_draft_layers(checkpoint, config)
        checkpoint.check_all_used()
        return floats

    def _open(self) -> Checkpoint:
        if self._path is None or not self._path.is_dir():  # another machine has its own cache
            self._path = ModelSource(self._model, self._revision).fetch_weights()
        return open_checkpoint(self._path)
