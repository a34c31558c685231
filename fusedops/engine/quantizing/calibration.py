"""Quantizes a layer at a time. The samples pass through each block once it is quantized, so that
the later ones are fitted to the inputs that they will really get.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.activation.ops import swiglu
from fusedops.engine.corpus import batch_of
from fusedops.engine.layers import Experts, Layer, Mlp, Weights
from fusedops.engine.linear import DenseLinear, Linear, QuantizedLinear, SplitLinear
from fusedops.engine.loading.weights import WeightLoader
from fusedops.engine.model import Decoder
from fusedops.engine.quantizing.recipes import Recipe
from fusedops.gemm.ops import quantize_weight

_TOKENS_AT_ONCE = 8192


def _in_slices(block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The intermediates of all the samples at once would be several times the layer's size."""
    return torch.cat([block(rows) for rows in x.split(_TOKENS_AT_ONCE)])


class _Pending:
    """Stands in for a block until it is called, and is then quantized with that input."""

    def __init__(self, quantize: Callable[[Tensor], Any]) -> None:
        self.quantize = quantize

    def __call__(self, x: Tensor) -> Tensor:
        self.block = self.quantize(x)
        return _in_slices(self.block, x)


def quantized_layers(
    loader: WeightLoader, embedding: Tensor, windows: list[list[int]], recipe: Recipe, act_bits: int
) -> Iterator[Layer]:
    """Only one layer's float weights are in memory at a time."""
    config, size = loader.config, len(windows[0])
    no_head = DenseLinear(embedding, None)
    model = Decoder(config, Weights(embedding, [], embedding[0], no_head), size)
    batch = batch_of(windows, model.device)
    k_cache, v_cache = embedding.new_empty(
        2, len(windows), size, config.num_kv_heads, config.head_dim
    )
    quantizer = _Quantizer(recipe, act_bits, config.num_kv_heads * config.head_dim)
    streams = [model.embed(batch)]
    for index, window in enumerate(config.windows):
        layer = loader.layer(index)
        pending: dict[str, Any] = quantizer.blocks_of(layer)
        layer, caches = dataclasses.replace(layer, **pending), (k_cache, v_cache)
        try:
            streams = model.run_layer(layer, streams, caches, window)
        except ValueError as error:
            raise ValueError(f"model.layers.{index}: {error}") from None
        yield dataclasses.replace(layer, **{name: each.block for name, each in pending.items()})


@dataclasses.dataclass
class _Quantizer:
    recipe: Recipe
    act_bits: int
    v_rows: int

    def blocks_of(self, layer: Layer) -> dict[str, _Pending]:
        feed_forward: Any = self._experts if isinstance(layer.mlp, Experts) else self._mlp
        return {
            "qkv": _Pending(lambda x: self._qkv(layer.qkv, x)),
            "out": _Pending(lambda x: self._linear(layer.out, x, self.recipe.usual)),
            "mlp": _Pending(lambda x: feed_forward(layer.mlp, x)),
        }

    def _linear(
        self, dense: Linear, x: Tensor, options: dict[str, Any], rows: slice = slice(None)
    ) -> QuantizedLinear:
        assert isinstance(dense, DenseLinear)
        weight = quantize_weight(dense.weight[rows], inputs=x, **options)
        return QuantizedLinear(
            weight, None if dense.bias is None else dense.bias[rows], self.act_bits
        )

    def _qkv(self, dense: Linear, x: Tensor) -> Linear:
        usual, sensitive = self.recipe
        if usual == sensitive:
            return self._linear(dense, x, usual)
        qk = self._linear(dense, x, usual, slice(-self.v_rows))
        return SplitLinear([qk, self._linear(dense, x, sensitive, slice(-self.v_rows, None))])

    def _mlp(self, mlp: Mlp, x: Tensor) -> Mlp:
        gate_up = self._linear(mlp.gate_up, x, self.recipe.usual)
        hidden = _in_slices(lambda rows: swiglu(gate_up(rows)), x)
        return Mlp(gate_up, self._linear(mlp.down, hidden, self.recipe.sensitive))

    def _experts(self, experts: Experts, x: Tensor) -> Experts:
        """A layer's experts share their statistics, so one that few samples reach is sound."""
        gate_up, down = experts.gate_up, experts.down
        assert isinstance(gate_up, Tensor)
        assert isinstance(down, Tensor)
        favourites = experts.route(x)[1][:, :2]
        routed = ((x[(favourites == e).any(1)], matrix) for e, matrix in enumerate(gate_up))
        hidden = torch.cat([swiglu(F.linear(rows, matrix)) for rows, matrix in routed])
        return dataclasses.replace(
            experts,
            gate_up=quantize_weight(gate_up, inputs=x, **self.recipe.usual),
            down=quantize_weight(down, inputs=hidden, **self.recipe.sensitive),
            act_bits=self.act_bits,
        )
