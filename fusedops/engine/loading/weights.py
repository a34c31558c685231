"""From a checkpoint's tensor names to the decoder's weights, a layer at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops.engine.config import COMPRESSED_TENSORS, OWN_METHOD, ExpertConfig, ModelConfig
from fusedops.engine.layers import Experts, Layer, Mlp, Weights
from fusedops.engine.linear import DenseLinear, Linear, QuantizedLinear, SplitLinear, dense_linear
from fusedops.engine.loading.checkpoint import Checkpoint
from fusedops.engine.loading.packed import is_compressed, join_rows, read_compressed, read_own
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


@dataclass
class WeightLoader:
    checkpoint: Checkpoint
    config: ModelConfig
    dtype: torch.dtype
    device: torch.device
    act_bits: int | None  # None leaves the weights unquantized
    keeps_plain_tensors: bool = False  # for the quantizer, which reads them

    def load(self) -> Weights:
        embedding, final_norm, *head = (
            tensor.to(self.device, self.dtype, copy=True)
            for tensor in self.outer_tensors().values()
        )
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
        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        q_norm, k_norm = (
            self._tensor(f"{attention}.{name}.weight", config.head_dim) if config.qk_norm else None
            for name in ("q_norm", "k_norm")
        )
        is_sparse = config.experts is not None and index in config.experts.layers
        return Layer(
            self._tensor(f"{layer}.input_layernorm.weight", hidden),
            self._linear(
                attention, hidden, config.qkv_bias, q_proj=q_size, k_proj=kv_size, v_proj=kv_size
            ),
            q_norm,
            k_norm,
            self._linear(attention, q_size, config.out_bias, o_proj=hidden),
            self._tensor(f"{layer}.post_attention_layernorm.weight", hidden),
            self._experts(layer, config.experts)
            if config.experts and is_sparse
            else self._mlp(layer),
        )

    def _mlp(self, layer: str) -> Mlp:
        config, mlp = self.config, f"{layer}.mlp"
        hidden, width = config.hidden_size, config.intermediate_size
        return Mlp(
            self._linear(mlp, hidden, config.mlp_bias, gate_proj=width, up_proj=width),
            self._linear(mlp, width, config.mlp_bias, down_proj=hidden),
        )

    def _experts(self, layer: str, experts: ExpertConfig) -> Experts:
        count, width = experts.num_experts, experts.intermediate_size
        hidden = self.config.hidden_size
        places = [(f"{layer}.{b}", name) for b in ("mlp", "block_sparse_moe") for name in _ROUTERS]
        block, name = next((p for p in places if ".".join(p) in self.checkpoint), places[0])
        router = self._tensor(f"{block}.{name}", count, hidden)

        shapes = (count, 2 * width, hidden), (count, hidden, width)
        if self._method == OWN_METHOD:
            names = (f"{block}.{name}" for name in _STACKED_EXPERTS[0])
            parts = (read_own(self.checkpoint, n, *s) for n, s in zip(names, shapes, strict=True))
            matrices = [self._placed(each) for each in parts]
        else:
            matrices = self._expert_matrices(block, shapes)
        return Experts(experts, router, matrices[0], matrices[1], self.act_bits or 4)

    def _expert_matrices(self, block: str, shapes: tuple[tuple[int, int, int], ...]) -> list[Any]:
        for names in _STACKED_EXPERTS:
            if any(f"{block}.{name}" in self.checkpoint for name in names):
                pairs = zip(names, shapes, strict=True)
                return [self._rounded(self._tensor(f"{block}.{n}", *shape)) for n, shape in pairs]
        is_mixtral = block.endswith("block_sparse_moe")
        projections = (
            (("w1", "w3"), ("w2",)) if is_mixtral else (("gate_proj", "up_proj"), ("down_proj",))
        )
        matrices: list[Tensor | Int4Weight] = []
        for each, (count, height, features) in zip(projections, shapes, strict=True):
            rows = {
                f"{block}.experts.{e}.{n}": height // len(each) for e in range(count) for n in each
            }
            if parts := self._compressed(rows, features):
                stacked = (tensor.unflatten(0, (count, height)) for tensor in parts[:3])
                matrices.append(self._placed(Parts._make((*stacked, *parts[3:]))))
            else:
                joined = self._join({f"{name}.weight": n for name, n in rows.items()}, features)
                matrices.append(self._rounded(joined.view(count, height, features)))
        return matrices

    def _linear(self, module: str, features: int, has_bias: bool, **rows: int) -> Linear:
        """One linear for all the projections in `rows`, which share an input."""

        def split(*groups: list[str]) -> SplitLinear:
            parts: list[Any] = [
                self._linear(module, features, has_bias, **{name: rows[name] for name in group})
                for group in groups
            ]
            return SplitLinear(parts)

        named = {f"{module}.{name}": count for name, count in rows.items()}
        weight: Tensor | Int4Weight
        if self._method == OWN_METHOD:
            if len(rows) == 3 and f"{module}.v_proj.codes" in self.checkpoint:
                return split(["q_proj", "k_proj"], ["v_proj"])
            name = f"{module}.{_FUSED_NAMES.get(tuple(rows), next(iter(rows)))}"
            named = {name: sum(rows.values())}
            weight = self._placed(read_own(self.checkpoint, name, named[name], features))
        elif parts := self._compressed(named, features):
            weight = self._placed(parts)
        elif len(rows) > 1 and self._method == COMPRESSED_TENSORS:
            return split(*([name] for name in rows))
        else:
            weight = self._rounded(
                self._join({f"{n}.weight": c for n, c in named.items()}, features)
            )

        bias = self._join({f"{n}.bias": count for n, count in named.items()}) if has_bias else None
        if isinstance(weight, Int4Weight):
            return QuantizedLinear(weight, bias, self.act_bits or 4)
        return DenseLinear(weight, bias) if self.keeps_plain_tensors else dense_linear(weight, bias)

    @property
    def _method(self) -> str | None:
        return None if self.config.quantization is None else self.config.quantization.method

    def _compressed(self, rows: dict[str, int], features: int) -> Parts | None:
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

    def _tensor(self, name: str, rows: int, *trailing: int) -> Tensor:
        return self._join({name: rows}, *trailing)

    def _join(self, rows: dict[str, int], *trailing: int) -> Tensor:
        """The named tensors end to end, copied straight from the files into place."""
        parts = [self.checkpoint.read(name, count, *trailing) for name, count in rows.items()]
        joined = torch.empty(sum(rows.values()), *trailing, dtype=self.dtype, device=self.device)
        for target, part in zip(joined.split(list(rows.values())), parts, strict=True):
            target.copy_(part)
        return joined
