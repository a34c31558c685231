"""A linear layer of a vLLM model whose weight comes from a quantized folder."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    LinearMethodBase,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from fusedops.checkpoints.sharding import Shard, Span, whole
from fusedops.gemm.ops import quantized_linear
from fusedops.integrations.vllm._folder import QuantizedFolder
from fusedops.nn import QuantizedLinear


class _PackedParts(torch.nn.ModuleList, WeightReloadValidator):
    def validate_weight_reload(self) -> None:
        raise ValueError("the weights of a folder from `fusedops quantize` can't be reloaded")


class QuantizedLinearMethod(LinearMethodBase):
    def __init__(self, folder: QuantizedFolder, modules: list[str]) -> None:
        self.folder, self._modules = folder, modules

    def create_weights(self, layer: LinearBase, *args: Any, **options: Any) -> None:
        # It marks the layer's device, which vLLM's LoRA looks for under this name.
        layer.register_buffer("qweight", torch.empty(0), persistent=False)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        n, k = _spans(layer)
        rows = [n] if len(self._modules) == 1 else [n[:2], n[2:]]  # Q and K, then V
        parts = list(zip(self._modules, rows, strict=True))
        layer.parts = _PackedParts(
            QuantizedLinear(self.folder.weight(module, spans, k)).to(layer.qweight.device)
            for module, spans in parts
        )
        if layer.bias is not None:
            layer.bias.data.copy_(torch.cat([self.folder.bias(*part) for part in parts]))
        else:
            for module in self._modules:
                self.folder.check_no_bias(module)

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(layer.parts) == 1:
            return quantized_linear(x, layer.parts[0].weight, bias)
        y = torch.cat([part(x) for part in layer.parts], dim=-1)
        return y if bias is None else y + bias


def _spans(layer: LinearBase) -> tuple[list[Span], Span]:
    """This rank's share of N, for each projection in the layer, and of K."""
    shard, k = Shard(layer.tp_rank, layer.tp_size), whole(layer.input_size)
    if isinstance(layer, QKVParallelLinear):
        q = shard.part(layer.total_num_heads, layer.head_size)
        kv = shard.part(layer.total_num_kv_heads, layer.head_size)
        return [q, kv, kv], k
    if isinstance(layer, ColumnParallelLinear):
        return [shard.part(n) for n in getattr(layer, "output_sizes", [layer.output_size])], k
    if isinstance(layer, RowParallelLinear):
        return [whole(layer.output_size)], shard.part(layer.input_size)
    return [whole(layer.output_size)], k
