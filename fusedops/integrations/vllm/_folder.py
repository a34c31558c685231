"""A folder from `fusedops quantize`, as the layers of a vLLM model find their weights in it.

vLLM loads the float tensors. Each quantized layer reads its own, with the engine's reader, so
that a folder is checked and sharded in the same way in both.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.schemes.native import NativeReader
from fusedops.checkpoints.sharding import Span, take_spans, total_size
from fusedops.checkpoints.source import ModelSource
from fusedops.gemm.ops import QuantizedWeight

_STORED_ROUTER = ".mlp.gate."
_VLLM_ROUTERS = {
    "mixtral": ".block_sparse_moe.gate.",
    "granitemoe": ".block_sparse_moe.gate.",
    "gpt_oss": ".mlp.router.",
}
_STORED_BLOCKS = {".attn.": ".self_attn.", ".block_sparse_moe.": ".mlp."}


class QuantizedFolder:
    """It holds no open file, since vLLM sends it to other processes."""

    def __init__(
        self, model: str, revision: str | None, model_type: str, scheme: Mapping[str, Any]
    ) -> None:
        self._reader = NativeReader(scheme)
        self._model, self._revision = model, revision
        self._router = _VLLM_ROUTERS.get(model_type, _STORED_ROUTER)
        self._path: Path | None = None
        names = list(self._open())
        self._modules = {name.rpartition(".")[0] for name in names}
        self._quantized = {n.removesuffix(".layout") for n in names if n.endswith(".layout")}

    def stored_name(self, prefix: str) -> str:
        """The folder's name for a module of vLLM's."""
        name = f"{prefix}.".replace(self._router, _STORED_ROUTER)
        for theirs, ours in _STORED_BLOCKS.items():
            name = name.replace(theirs, ours)
        return name.removesuffix(".")

    def quantized_parts(self, prefix: str) -> list[str]:
        """The modules that make up a linear layer along N, or none if it is stored in floats."""
        name = self.stored_name(prefix)
        if name in self._quantized:
            return [name]
        parts = [name.replace("qkv_proj", part) for part in ("qk_proj", "v_proj")]
        if self._quantized.issuperset(parts):
            return parts
        if name not in self._modules:
            raise ValueError(f"{self._model} has no weights for vLLM's layer {prefix}")
        return []

    def float_tensors(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Those of the folder's tensors that vLLM should load, under the names that it expects."""
        for name, tensor in tensors:
            module = name.rpartition(".")[0]
            if self._quantized.isdisjoint((module, f"model.{module}")):
                yield name.replace(_STORED_ROUTER, self._router), tensor

    def weight(self, module: str, n: Sequence[Span], k: Span) -> QuantizedWeight:
        weight = self._reader.read(self._open(), {module: list(n)}, k)
        assert weight is not None
        return weight

    def experts(self, module: str, count: int, n: Sequence[Span], k: Span) -> QuantizedWeight:
        return self._reader.read_stacked(self._open(), module, count, n, k)

    def bias(self, module: str, n: Sequence[Span], *experts: int) -> Tensor:
        stored = self._open().read(f"{module}.bias", *experts, total_size(n))
        return torch.cat(take_spans(stored, n, -1), -1)

    def _open(self) -> Checkpoint:
        if self._path is None or not self._path.is_dir():  # another machine has its own cache
            self._path = ModelSource(self._model, self._revision).fetch_weights()
        return Checkpoint(self._path)
