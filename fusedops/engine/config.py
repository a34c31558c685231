"""The facts about a model that the decoder needs, whichever family it is from."""

from dataclasses import dataclass

import torch
from torch import Tensor

OWN_METHOD, COMPRESSED_TENSORS = "fusedops", "compressed-tensors"
FOLDER_VERSION = 1


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint that is already quantized says it is."""

    method: str
    act_bits: int
    group_sizes: frozenset[int] = frozenset()  # compressed-tensors keeps these in its config


@dataclass(frozen=True)
class ExpertConfig:
    num_experts: int
    top_k: int
    intermediate_size: int
    renormalize: bool
    layers: frozenset[int]  # the other layers have a dense MLP


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, how many keys a query sees
    max_positions: int
    rope_frequencies: Tensor  # [head_dim / 2]
    rope_scale: float
    norm_eps: float
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    experts: ExpertConfig | None
    attention_scale: float | None
    embedding_scale: float
    residual_scale: float
    logits_divisor: float
    dtype: torch.dtype | None
    end_tokens: frozenset[int]
    quantization: Quantization | None

    @property
    def num_layers(self) -> int:
        return len(self.windows)
