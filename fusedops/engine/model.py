"""The one decoder that serves every supported family."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from fusedops.attention.ops import norm_rope_append, paged_attention
from fusedops.engine.batch import Batch
from fusedops.engine.config import ModelConfig
from fusedops.engine.layers import Layer, Mlp, Weights
from fusedops.engine.linear import Linear, QuantizedLinear
from fusedops.gemm.ops import norm_quantize
from fusedops.norm.ops import add_rms_norm, rms_norm
from fusedops.runtime.registry import trusted_arguments

KvCache = list[tuple[Tensor, Tensor]]


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, max_positions: int) -> None:
        self.config = config
        self.weights = weights
        self.dtype, self.device = weights.embedding.dtype, weights.embedding.device
        angles = torch.outer(torch.arange(max_positions).float(), config.rope_frequencies)
        self.cos = (angles.cos() * config.rope_scale).to(self.device)
        self.sin = (angles.sin() * config.rope_scale).to(self.device)
        self._has_run = False

    def __call__(self, batch: Batch, cache: KvCache) -> Tensor:
        """Append the batch's keys to the cache, and return the logits of `batch.logit_rows`."""
        # One checked step shows that the ops accept this model's shapes.
        with trusted_arguments() if self._has_run else contextlib.nullcontext():
            logits = self._forward(batch, cache)
        self._has_run = True
        return logits

    def _forward(self, batch: Batch, cache: KvCache) -> Tensor:
        config, weights = self.config, self.weights
        x, residual = self.embed(batch), None
        for layer, layer_cache, window in zip(weights.layers, cache, config.windows, strict=True):
            x, residual = self.run_layer(layer, x, residual, batch, layer_cache, window)
        x, _ = self._norm(x, residual, weights.final_norm, None)
        return _scaled(weights.head(x.index_select(0, batch.logit_rows)), 1 / config.logits_divisor)

    def embed(self, batch: Batch) -> Tensor:
        return _scaled(self.weights.embedding[batch.token_ids], self.config.embedding_scale)

    def run_layer(
        self,
        layer: Layer,
        x: Tensor,
        residual: Tensor | None,
        batch: Batch,
        cache: tuple[Tensor, Tensor],
        window: int | None,
    ) -> tuple[Tensor, Tensor]:
        """A block's output is added to the residual by the norm after it, so they travel apart."""
        normed, residual = self._norm(x, residual, layer.attention_norm, layer.qkv)
        x = _scaled(
            self._attention(normed, layer, batch, cache, window), self.config.residual_scale
        )
        reader = layer.mlp.gate_up if isinstance(layer.mlp, Mlp) else None
        normed, residual = self._norm(x, residual, layer.mlp_norm, reader)
        return _scaled(layer.mlp(normed), self.config.residual_scale), residual

    def _norm(
        self, x: Tensor, residual: Tensor | None, gain: Tensor, reader: Linear | None
    ) -> tuple[Any, Tensor]:
        """Its output comes quantized, if the linear that reads it is."""
        eps = self.config.norm_eps
        if isinstance(reader, QuantizedLinear):
            return norm_quantize(x, residual, gain, eps, reader.weight, reader.act_bits)
        if residual is None:
            return rms_norm(x, gain, eps), x
        return add_rms_norm(x, residual, gain, eps)

    def _attention(
        self,
        x: Tensor,
        layer: Layer,
        batch: Batch,
        cache: tuple[Tensor, Tensor],
        window: int | None,
    ) -> Tensor:
        config = self.config
        heads = layer.qkv(x).unflatten(1, (-1, config.head_dim))
        q, k, v = heads.split([config.num_heads, config.num_kv_heads, config.num_kv_heads], dim=1)
        q = norm_rope_append(
            q, k, v, *cache, batch.slots, batch.positions, self.cos, self.sin,
            q_weight=layer.q_norm, k_weight=layer.k_norm, eps=config.norm_eps,
        )  # fmt: skip
        out = paged_attention(
            q, *cache, batch.page_table, batch.cu_seqlens_q, batch.seqlens_k,
            causal=True, scale=config.attention_scale,
            window=None if window is None else (window - 1, 0),
        )  # fmt: skip
        return layer.out(out.flatten(1))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
