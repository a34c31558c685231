"""From a checkpoint's tensor names to the decoder's weights, a layer at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops.engine.config import COMPRESSED_TENSORS, OWN_METHOD, ExpertConfig, ModelConfig
from fusedops.engine.layers import Experts, Layer, Mlp, Weights
from fusedops.engine.linear import DenseLinear, Linear, QuantizedLinear, SplitLinear, dense_linear
from fusedops.engine.loading.checkpoint import Checkpoint
from fusedops.engine.loading.packed import (
    cut_rows,
    is_compressed,
    join_rows,
    read_compressed,
    read_own,
)
from fusedops.engine.sharding import Shard, Span, whole
from fusedops.gemm.ops import Int4Weight, Parts, quantize_weight

_EMBEDDING, _FINAL_NORM, _HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
# What our own folders call projections that are quantized together.
_FUSED_NAMES = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("q_proj", "k_proj"): "qk_proj",
    ("gate_proj", "up_proj"): "gate_up_proj",
}
# transformers writes experts in any of these ways, depending on the family and the version.
_ROUTERS = ("gate.weight", "router.layer.weight", "router.weight")
_STACKED_EXPERTS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)

_EXPERT_NAMES = {
    "mlp": (("gate_proj", "up_proj"), ("down_proj",)),
    "block_sparse_moe": (("w1", "w3"), ("w2",)),
}


@dataclass
class WeightLoader:
    checkpoint: Checkpoint
    config: ModelConfig
    dtype: torch.dtype
    device: torch.device
    act_bits: int | None  # None leaves the weights unquantized
    shard: Shard
    keeps_plain_tensors: bool = False  # for the quantizer, which reads them

    def load(self) -> Weights:
        embedding, final_norm, *head = self.outer_tensors().values()
        embedding, *head = map(self._own_vocabulary, (embedding, *head))
        final_norm = self._joined([final_norm])
        layers = [self.layer(index) for index in range(self.config.num_layers)]
        return Weights(embedding, layers, final_norm, dense_linear(head[0] if head else embedding))

    def outer_tensors(self) -> dict[str, Tensor]:
        """As they are stored: the embedding, the last norm, and the head unless it is tied."""
        config, read = self.config, self.checkpoint.read
        table_shape = (config.vocab_size, config.hidden_size)
        for name in (_EMBEDDING, _HEAD):
            if is_compressed(self.checkpoint, module := name.removesuffix(".weight")):
                place = self.checkpoint.path_of(f"{name}_scale")
                raise ValueError(f"{place}: a quantized {module} is not supported")
        # A tied checkpoint may keep its one table under either name.
        stored = [name for name in (_EMBEDDING, _HEAD) if name in self.checkpoint]
        is_shared = config.tied_embeddings and len(stored) == 1
        return {
            _EMBEDDING: read(stored[0] if is_shared else _EMBEDDING, *table_shape),
            _FINAL_NORM: read(_FINAL_NORM, config.hidden_size),
            **({} if is_shared else {_HEAD: read(_HEAD, *table_shape)}),
        }

    def layer(self, index: int) -> Layer:
        config, layer = self.config, f"model.layers.{index}"
        hidden, attention = config.hidden_size, f"{layer}.self_attn"
        q, kv = (
            self.shard.part(n, config.head_dim) for n in (config.num_heads, config.num_kv_heads)
        )
        q_norm, k_norm = (
            self._tensor(f"{attention}.{name}.weight", config.head_dim) if config.qk_norm else None
            for name in ("q_norm", "k_norm")
        )
        is_sparse = config.experts is not None and index in config.experts.layers
        return Layer(
            self._tensor(f"{layer}.input_layernorm.weight", hidden),
            self._linear(attention, whole(hidden), config.qkv_bias, q_proj=q, k_proj=kv, v_proj=kv),
            q_norm,
            k_norm,
            self._linear(attention, q, config.out_bias, o_proj=whole(hidden)),
            self._tensor(f"{layer}.post_attention_layernorm.weight", hidden),
            self._experts(layer, config.experts)
            if config.experts and is_sparse
            else self._mlp(layer),
        )

    def _mlp(self, layer: str) -> Mlp:
        config, mlp = self.config, f"{layer}.mlp"
        hidden, width = whole(config.hidden_size), self.shard.part(config.intermediate_size)
        return Mlp(
            self._linear(mlp, hidden, config.mlp_bias, gate_proj=width, up_proj=width),
            self._linear(mlp, width, config.mlp_bias, down_proj=hidden),
        )

    def _experts(self, layer: str, experts: ExpertConfig) -> Experts:
        count, width = experts.num_experts, self.shard.part(experts.intermediate_size)
        hidden = whole(self.config.hidden_size)
        places = [(f"{layer}.{b}", name) for b in _EXPERT_NAMES for name in _ROUTERS]
        block, name = next((p for p in places if ".".join(p) in self.checkpoint), places[0])
        router = self._tensor(f"{block}.{name}", count, hidden.size)
        shapes = ([width, width], hidden), ([hidden], width)
        gate_up, down = (self._stack(block, i, count, *shape) for i, shape in enumerate(shapes))
        return Experts(experts, router, gate_up, down, self.act_bits or 4)

    def _stack(
        self, block: str, which: int, count: int, rows: list[Span], features: Span
    ) -> Tensor | Int4Weight:
        """All the experts' gate and up projections if `which` is 0, else their down projections."""
        if self._method == OWN_METHOD:
            name = f"{block}.{_STACKED_EXPERTS[0][which]}"
            return self._placed(read_own(self.checkpoint, name, rows, features, count))
        for names in _STACKED_EXPERTS:
            if any(f"{block}.{name}" in self.checkpoint for name in names):
                shape = count, sum(span.size for span in rows), features.size
                stored = self.checkpoint.read(f"{block}.{names[which]}", *shape)
                return self._rounded(self._joined(cut_rows(stored[..., features.slice], rows), 1))
        pairs = list(zip(_EXPERT_NAMES[block.rpartition(".")[2]][which], rows, strict=True))
        named = {f"{block}.experts.{e}.{name}": span for e in range(count) for name, span in pairs}
        if parts := self._compressed(named, features):
            stacked = (tensor.unflatten(0, (count, -1)) for tensor in parts[:3])
            return self._placed(Parts._make((*stacked, *parts[3:])))
        return self._rounded(self._join(named, "weight", features).unflatten(0, (count, -1)))

    def _linear(self, module: str, features: Span, has_bias: bool, **rows: Span) -> Linear:
        """One linear for all the projections in `rows`, which share an input."""

        def split(*groups: list[str]) -> SplitLinear:
            parts: list[Any] = [
                self._linear(module, features, has_bias, **{name: rows[name] for name in group})
                for group in groups
            ]
            return SplitLinear(parts)

        named = {f"{module}.{name}": span for name, span in rows.items()}
        weight: Tensor | Int4Weight
        if self._method == OWN_METHOD:
            if len(rows) == 3 and f"{module}.v_proj.codes" in self.checkpoint:
                return split(["q_proj", "k_proj"], ["v_proj"])
            name = f"{module}.{_FUSED_NAMES.get(tuple(rows), next(iter(rows)))}"
            weight = self._placed(read_own(self.checkpoint, name, list(rows.values()), features))
        elif parts := self._compressed(named, features):
            weight = self._placed(parts)
        elif len(rows) > 1 and self._method == COMPRESSED_TENSORS:
            return split(*([name] for name in rows))
        else:
            weight = self._rounded(self._join(named, "weight", features))

        bias = None
        # Where the ranks' outputs are summed, one of them adds the bias.
        if has_bias and features.start == 0 and self._method == OWN_METHOD:
            stored = self.checkpoint.read(f"{name}.bias", sum(span.size for span in rows.values()))
            bias = self._joined(cut_rows(stored[:, None], list(rows.values())))[:, 0]
        elif has_bias and features.start == 0:
            bias = self._join(named, "bias")
        if isinstance(weight, Int4Weight):
            return QuantizedLinear(weight, bias, self.act_bits or 4)
        return DenseLinear(weight, bias) if self.keeps_plain_tensors else dense_linear(weight, bias)

    @property
    def _method(self) -> str | None:
        return None if self.config.quantization is None else self.config.quantization.method

    def _compressed(self, rows: dict[str, Span], features: Span) -> Parts | None:
        """The projections joined, if compressed-tensors quantized them all, and alike."""
        scheme = self.config.quantization
        if scheme is None or not all(is_compressed(self.checkpoint, name) for name in rows):
            return None
        return join_rows(
            [read_compressed(self.checkpoint, n, c, features, scheme) for n, c in rows.items()]
        )

    def _placed(self, parts: Parts) -> Int4Weight:
        return Int4Weight._from_parts(parts).to(self.device)

    def _rounded(self, weight: Tensor) -> Tensor | Int4Weight:
        """What a quantized checkpoint left in floats stays so."""
        return weight if self.act_bits is None or self._method else quantize_weight(weight)

    def _own_vocabulary(self, table: Tensor) -> Tensor:
        span = self.shard.vocabulary(len(table))
        rows = table[span.slice]
        return self._joined([rows, rows.new_zeros(span.length - len(rows), rows.shape[1])])

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return self._joined([self.checkpoint.read(name, *shape)])

    def _join(self, rows: dict[str, Span], key: str, *features: Span) -> Tensor:
        """This rank's part of each module's tensor, end to end."""
        parts = []
        for module, span in rows.items():
            sizes, slices = zip(*((s.size, s.slice) for s in (span, *features)), strict=True)
            parts.append(self.checkpoint.read(f"{module}.{key}", *sizes)[slices])
        return self._joined(parts)

    def _joined(self, parts: list[Tensor], dim: int = 0) -> Tensor:
        """Copied straight from the files into place."""
        sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
        shape[dim] = sum(sizes)
        joined = torch.empty(shape, dtype=self.dtype, device=self.device)
        for target, part in zip(joined.split(sizes, dim), parts, strict=True):
            target.copy_(part)
        return joined
