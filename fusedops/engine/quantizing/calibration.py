"""Quantizes one layer at a time.

The samples pass through each block once it is quantized, so that later blocks are fitted to the
inputs that they will really get.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.activation.ops import swiglu
from fusedops.engine.corpus import batch_of
from fusedops.engine.model.batch import LayerCache
from fusedops.engine.model.config import ModelConfig
from fusedops.engine.model.decoder import Embedding
from fusedops.engine.model.layer import DecoderLayer
from fusedops.engine.model.linear import (
    Activation,
    DenseLinear,
    Linear,
    QuantizedLinear,
    SplitLinear,
)
from fusedops.engine.model.mlp import Mlp
from fusedops.engine.model.moe import Moe
from fusedops.engine.model.weights import WeightLoader
from fusedops.engine.quantizing.recipes import Recipe
from fusedops.gemm.ops import quantize_weight

_TOKENS_AT_ONCE = 8192


def quantized_layers(
    config: ModelConfig,
    loader: WeightLoader,
    windows: list[list[int]],
    recipe: Recipe,
    act_bits: int,
) -> Iterator[DecoderLayer]:
    """Yield each layer quantized. Only one layer's float weights are in memory at a time."""
    embedding = Embedding(config, loader)
    like, pages = embedding.weight.new_empty(0), (len(windows), len(windows[0]))
    streams = [embedding(batch_of(windows, like.device))]
    del embedding
    quantizer = _Quantizer(recipe, act_bits)
    for index in range(len(config.layers)):
        layer = DecoderLayer.load(config, loader, index)
        shapes = layer.self_attn.cache_shapes
        cache = LayerCache(tuple(like.new_empty(*pages, *shape) for shape in shapes))
        qkv_proj, o_proj, mlp = quantizer.pending_parts(layer)
        attention = replace(layer.self_attn, qkv_proj=qkv_proj, o_proj=o_proj)
        try:
            replace(layer, self_attn=attention, mlp=mlp)(streams, cache)
        except ValueError as error:
            raise ValueError(f"{layer.name}: {error}") from None
        attention = replace(attention, qkv_proj=qkv_proj.quantized, o_proj=o_proj.quantized)
        yield replace(layer, self_attn=attention, mlp=mlp.quantized)


def _in_slices(block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `block` to a few tokens at a time, so that its intermediates stay small."""
    return torch.cat([block(rows) for rows in x.split(_TOKENS_AT_ONCE)])


class _Pending(Linear):
    """Stands in for a linear layer or an MLP block, and quantizes it with the first input."""

    def __init__(self, quantize: Callable[[Tensor], Any]) -> None:
        self._quantize = quantize

    def __call__(self, x: Activation, out: Tensor | None = None) -> Tensor:
        assert isinstance(x, Tensor)
        self.quantized = self._quantize(x)
        return _in_slices(self.quantized, x)

    @property
    def input_linear(self) -> Linear:
        return self

    @property
    def nbytes(self) -> int:
        return self.quantized.nbytes


@dataclass
class _Quantizer:
    recipe: Recipe
    act_bits: int

    def pending_parts(self, layer: DecoderLayer) -> tuple[Any, Any, Any]:
        """Return stand-ins for the layer's `qkv_proj`, its `o_proj` and its MLP block."""
        attention, mlp = layer.self_attn, layer.mlp
        v_rows = attention.num_kv_heads * attention.spec.head_dim
        return (
            _Pending(lambda x: self._qkv(attention.qkv_proj, v_rows, x)),
            _Pending(lambda x: self._linear(attention.o_proj, x, self.recipe.usual)),
            _Pending(lambda x: self._moe(mlp, x) if isinstance(mlp, Moe) else self._mlp(mlp, x)),
        )

    def _linear(
        self, dense: Linear, x: Tensor, options: dict[str, Any], rows: slice = slice(None)
    ) -> QuantizedLinear:
        assert isinstance(dense, DenseLinear)
        weight = quantize_weight(dense.weight[rows], inputs=x, **options)
        bias = None if dense.bias is None else dense.bias[rows]
        return QuantizedLinear(weight, bias, self.act_bits)

    def _qkv(self, dense: Linear, v_rows: int, x: Tensor) -> Linear:
        usual, sensitive = self.recipe
        if usual == sensitive:
            return self._linear(dense, x, usual)
        qk = self._linear(dense, x, usual, slice(-v_rows))
        return SplitLinear([qk, self._linear(dense, x, sensitive, slice(-v_rows, None))])

    def _mlp(self, mlp: Mlp, x: Tensor) -> Mlp:
        gate_up = self._linear(mlp.gate_up_proj, x, self.recipe.usual)
        gated = _in_slices(lambda rows: swiglu(gate_up(rows), activation=mlp.spec.activation), x)
        return Mlp(mlp.spec, gate_up, self._linear(mlp.down_proj, gated, self.recipe.sensitive))

    def _moe(self, moe: Moe, x: Tensor) -> Moe:
        """Quantize experts with shared statistics, so that one that few samples reach is sound."""
        gate_up, spec = moe.gate_up_proj, moe.spec
        assert isinstance(gate_up, DenseLinear)
        top_two = moe.route(x)[1][:, :2]
        gated = []
        for expert, weight in enumerate(gate_up.weight):
            bias = None if gate_up.bias is None else gate_up.bias[expert]
            both = F.linear(x[(top_two == expert).any(1)], weight, bias)
            gate, up = (both[:, ::2], both[:, 1::2]) if spec.interleaved else both.chunk(2, dim=1)
            gated.append(swiglu(gate, up, activation=spec.activation))
        return replace(
            moe,
            gate_up_proj=self._linear(gate_up, x, self.recipe.usual),
            down_proj=self._linear(moe.down_proj, torch.cat(gated), self.recipe.sensitive),
        )
