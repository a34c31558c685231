"""A model's weights, fused as the ops want them, and the blocks that apply them."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusedops.activation.ops import swiglu
from fusedops.engine.config import ExpertConfig
from fusedops.engine.linear import Linear, QuantizedLinear, apply_into
from fusedops.gemm.ops import Int4Weight, swiglu_quantize
from fusedops.moe.ops import fused_moe, route


@dataclass
class Mlp:
    gate_up: Linear
    down: Linear

    def __call__(self, x: Any, target: Tensor | None = None) -> Tensor:
        """`x` is already quantized, if `gate_up` is."""
        both, down = self.gate_up(x), self.down
        if isinstance(down, QuantizedLinear):
            return down(swiglu_quantize(both, down.weight, down.act_bits))
        return apply_into(down, swiglu(both), target)

    @property
    def bytes_per_token(self) -> int:
        return self.gate_up.bytes_per_token + self.down.bytes_per_token


@dataclass
class Experts:
    config: ExpertConfig
    router: Tensor
    gate_up: Tensor | Int4Weight
    down: Tensor | Int4Weight
    act_bits: int = 4

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return route(
            F.linear(x, self.router), self.config.top_k, renormalize=self.config.renormalize
        )

    def __call__(self, x: Tensor) -> Tensor:
        return fused_moe(x, self.gate_up, self.down, *self.route(x), act_bits=self.act_bits)

    @property
    def bytes_per_token(self) -> int:
        one_expert = (self.gate_up.nbytes + self.down.nbytes) // self.config.num_experts
        return self.router.nbytes + self.config.top_k * one_expert


@dataclass
class Layer:
    attention_norm: Tensor
    qkv: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Linear
    mlp_norm: Tensor
    mlp: Mlp | Experts


@dataclass
class Weights:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Linear

    @property
    def bytes_per_token(self) -> int:
        """The matrices that decoding one token reads."""
        blocks = (block for layer in self.layers for block in (layer.qkv, layer.out, layer.mlp))
        return self.head.bytes_per_token + sum(block.bytes_per_token for block in blocks)
