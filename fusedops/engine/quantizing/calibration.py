"""Quantizes one layer at a time.

The samples pass through the float model and the quantized one side by side. Each weight is fitted
to the inputs that it will really get, and to the outputs that the float model gives.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.activation.ops import swiglu
from fusedops.engine.corpus import batch_of
from fusedops.engine.model.attention import Attention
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
from fusedops.engine.model.linear_attention import LinearAttention
from fusedops.engine.model.mlp import Mlp
from fusedops.engine.model.moe import Moe
from fusedops.engine.model.residual import ResidualStream
from fusedops.engine.model.weights import WeightLoader
from fusedops.engine.quantizing.correction import correction
from fusedops.engine.quantizing.folding import fold_smoothing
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
    exact, stream = (embedding(batch_of(windows, like.device)) for _ in range(2))
    del embedding
    for index in range(len(config.layers)):
        layer = DecoderLayer.load(config, loader, index)
        shapes = layer.self_attn.cache_shapes
        cache = LayerCache(tuple(like.new_empty(*pages, *shape) for shape in shapes))
        try:
            layer = _Quantizer(recipe, act_bits, layer, _trace(layer, exact, cache), stream)(cache)
        except ValueError as error:
            raise ValueError(f"{layer.name}: {error}") from None
        yield layer


def _with_parts(layer: DecoderLayer, qkv_proj: Any, o_proj: Any, mlp: Any) -> DecoderLayer:
    attention = replace(layer.self_attn, qkv_proj=qkv_proj, o_proj=o_proj)
    return replace(layer, self_attn=attention, mlp=mlp)


def _in_slices(block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `block` to a few tokens at a time, so that its intermediates stay small."""
    return torch.cat([block(rows) for rows in x.split(_TOKENS_AT_ONCE)])


class _Pending(Linear):
    """Stands in for a linear layer or an MLP block, and makes it from the first input."""

    def __init__(self, make: Callable[[Tensor], Any]) -> None:
        self._make: Callable[[Tensor], Any] | None = make

    def __call__(self, x: Activation, out: Tensor | None = None) -> Tensor:
        assert isinstance(x, Tensor)
        assert self._make is not None
        self.block, self._make = self._make(x), None
        return _in_slices(self.block, x)

    @property
    def input_linear(self) -> Linear:
        return self

    @property
    def nbytes(self) -> int:
        return self.block.nbytes


class _Seen(NamedTuple):
    """What a projection met in the float model."""

    x: Tensor
    residual: Tensor


def _trace(layer: DecoderLayer, stream: ResidualStream, cache: LayerCache) -> dict[str, _Seen]:
    """Run the float layer, and return what each of its projections met."""
    seen, attention, mlp = {}, layer.self_attn, layer.mlp

    def watched(name: str, block: Any) -> _Pending:
        def watch(x: Tensor) -> Any:
            assert stream.residual is not None
            seen[name] = _Seen(x, stream.residual)
            return block

        return _Pending(watch)

    def dense_mlp(x: Tensor) -> Any:
        assert isinstance(mlp, Mlp)
        gated.append(swiglu(mlp.gate_up_proj(x), activation=mlp.spec.activation))
        return mlp.down_proj(gated[-1])

    gated: list[Tensor] = []
    qkv_proj, o_proj = watched("qkv", attention.qkv_proj), watched("o", attention.o_proj)
    block = watched("mlp", mlp if isinstance(mlp, Moe) else dense_mlp)
    _with_parts(layer, qkv_proj, o_proj, block)([stream], cache)
    if gated:
        seen["down"] = seen["mlp"]._replace(x=torch.cat(gated))
    return seen


@dataclass
class _Quantizer:
    """Quantizes one layer's parts, each when it is given its input in the quantized model."""

    recipe: Recipe
    act_bits: int
    layer: DecoderLayer
    exact: dict[str, _Seen]
    stream: ResidualStream

    def __call__(self, cache: LayerCache) -> DecoderLayer:
        """Advance the stream through the layer, and return the layer quantized."""
        if self.recipe.format != "int4":  # which has a smoothing of its own
            inputs = {name: seen.x for name, seen in self.exact.items()}
            for name, factors in fold_smoothing(self.layer, inputs).items():
                inputs[name] *= factors
        parts = [_Pending(step) for step in (self._qkv_proj, self._o_proj, self._mlp)]
        _with_parts(self.layer, *parts)([self.stream], cache)
        return _with_parts(self.layer, *(part.block for part in parts))

    def _qkv_proj(self, x: Tensor) -> Linear:
        (usual, sensitive), attention = self.recipe, self.layer.self_attn
        dense = self._refit_input(attention.qkv_proj, x, self.exact["qkv"])
        if usual == sensitive or isinstance(attention, LinearAttention):
            return self._linear(dense, x, usual)
        assert isinstance(attention, Attention)
        v_rows = attention.num_kv_heads * attention.spec.head_dim
        qk = self._linear(dense, x, usual, slice(-v_rows))
        return SplitLinear([qk, self._linear(dense, x, sensitive, slice(-v_rows, None))])

    def _o_proj(self, x: Tensor) -> Linear:
        dense = self._refit_output(self.layer.self_attn.o_proj, x, self.exact["o"])
        return self._linear(dense, x, self.recipe.usual)

    def _mlp(self, x: Tensor) -> Mlp | Moe:
        if isinstance(mlp := self.layer.mlp, Moe):
            return self._moe(mlp, x)
        dense = self._refit_input(mlp.gate_up_proj, x, self.exact["mlp"])
        gate_up = self._linear(dense, x, self.recipe.usual)
        gated = _in_slices(lambda rows: swiglu(gate_up(rows), activation=mlp.spec.activation), x)
        dense = self._refit_output(mlp.down_proj, gated, self.exact["down"])
        return Mlp(mlp.spec, gate_up, self._linear(dense, gated, self.recipe.sensitive))

    def _refit_input(self, dense: Linear, x: Tensor, exact: _Seen) -> DenseLinear:
        """Refit a block's first projection, by predicting the drift of its input."""
        assert isinstance(dense, DenseLinear)
        weight = dense.weight.float()
        drift = correction(x, exact.x - x, _inverse_norms(x))
        return DenseLinear(torch.addmm(weight, weight, drift), dense.bias)

    def _refit_output(self, dense: Linear, x: Tensor, exact: _Seen) -> DenseLinear:
        """Refit a block's last projection, which can also undo the drift of the residual."""
        assert isinstance(dense, DenseLinear)
        config, errors = self.layer.config, F.linear(exact.x - x, dense.weight).float()
        output = F.linear(x, dense.weight) + errors
        if config.norm_names.post_attention is None:
            assert self.stream.residual is not None
            errors += (exact.residual - self.stream.residual) / config.residual_scale
            output += exact.residual / config.residual_scale
        # The next norm divides each token by its size.
        return DenseLinear(dense.weight + correction(x, errors, _inverse_norms(output)), dense.bias)

    def _linear(
        self, dense: Linear, x: Tensor, options: dict[str, Any], rows: slice = slice(None)
    ) -> QuantizedLinear:
        assert isinstance(dense, DenseLinear)
        weight = quantize_weight(dense.weight[rows], inputs=x, **options)
        bias = None if dense.bias is None else dense.bias[rows]
        return QuantizedLinear(weight, bias, self.act_bits)

    def _moe(self, moe: Moe, x: Tensor) -> Moe:
        """Quantize experts with shared statistics, so that one that few samples reach is sound."""
        gate_up, spec = moe.gate_up_proj, moe.spec
        assert isinstance(gate_up, DenseLinear)
        top_two = moe.router(x)[1][:, :2]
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
            shared=moe.shared and self._shared_experts(moe.shared, x),
        )

    def _shared_experts(self, mlp: Mlp, x: Tensor) -> Mlp:
        gate_up = self._linear(mlp.gate_up_proj, x, self.recipe.usual)
        gated = _in_slices(lambda rows: swiglu(gate_up(rows), activation=mlp.spec.activation), x)
        return Mlp(mlp.spec, gate_up, self._linear(mlp.down_proj, gated, self.recipe.sensitive))


def _inverse_norms(x: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=1, dtype=torch.float32)
    return norms.clamp(min=norms.median() / 8 + 1e-30).reciprocal()
