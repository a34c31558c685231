"""From a checkpoint's tensor names to the decoder's weights, a layer at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.engine.config import ExpertConfig, ModelConfig
from fusedops.engine.layers import Experts, Layer, Mlp, Weights
from fusedops.engine.linear import Linear, QuantizedLinear, dense_linear
from fusedops.engine.loading.checkpoint import Checkpoint
from fusedops.gemm.ops import quantize_weight

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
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

    def load(self) -> Weights:
        config = self.config
        table_shape = (config.vocab_size, config.hidden_size)
        # A tied checkpoint may keep its one table under either name.
        stored = [name for name in (_EMBEDDING, _HEAD) if name in self.checkpoint]
        is_shared = config.tied_embeddings and len(stored) == 1
        embedding = self._tensor(stored[0] if is_shared else _EMBEDDING, *table_shape)
        return Weights(
            embedding,
            [self._layer(index) for index in range(config.num_layers)],
            self._tensor("model.norm.weight", config.hidden_size),
            dense_linear(embedding if is_shared else self._tensor(_HEAD, *table_shape)),
        )

    def _layer(self, index: int) -> Layer:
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

        for gate_up_name, down_name in _STACKED_EXPERTS:
            if any(f"{block}.{name}" in self.checkpoint for name in (gate_up_name, down_name)):
                gate_up = self._tensor(f"{block}.{gate_up_name}", count, 2 * width, hidden)
                down = self._tensor(f"{block}.{down_name}", count, hidden, width)
                return self._as_experts(experts, router, gate_up, down)

        is_mixtral = block.endswith("block_sparse_moe")
        *gate_and_up, out = (
            ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
        )
        each = [f"{block}.experts.{expert}" for expert in range(count)]
        gate_up = self._join({f"{e}.{n}.weight": width for e in each for n in gate_and_up}, hidden)
        down = self._join({f"{e}.{out}.weight": hidden for e in each}, width)
        return self._as_experts(
            experts, router, gate_up.view(count, -1, hidden), down.view(count, -1, width)
        )

    def _as_experts(
        self, config: ExpertConfig, router: Tensor, gate_up: Tensor, down: Tensor
    ) -> Experts:
        if self.act_bits is None:
            return Experts(config, router, gate_up, down)
        return Experts(
            config, router, quantize_weight(gate_up), quantize_weight(down), self.act_bits
        )

    def _linear(self, module: str, features: int, has_bias: bool, **rows: int) -> Linear:
        """One linear for all the projections in `rows`, which share an input."""
        weight = self._join({f"{module}.{name}.weight": n for name, n in rows.items()}, features)
        biases = {f"{module}.{name}.bias": n for name, n in rows.items()}
        bias = self._join(biases) if has_bias else None
        if self.act_bits is None:
            return dense_linear(weight, bias)
        return QuantizedLinear(quantize_weight(weight), bias, self.act_bits)

    def _tensor(self, name: str, rows: int, *trailing: int) -> Tensor:
        return self._join({name: rows}, *trailing)

    def _join(self, rows: dict[str, int], *trailing: int) -> Tensor:
        """The named tensors end to end, copied straight from the files into place."""
        parts = [self.checkpoint.read(name, count, *trailing) for name, count in rows.items()]
        joined = torch.empty(sum(rows.values()), *trailing, dtype=self.dtype, device=self.device)
        for target, part in zip(joined.split(list(rows.values())), parts, strict=True):
            target.copy_(part)
        return joined
