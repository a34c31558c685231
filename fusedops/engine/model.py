"""The one decoder that serves every supported family."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.attention.ops import norm_rope_append, paged_attention
from fusedops.engine.batch import Batch
from fusedops.engine.config import ModelConfig
from fusedops.engine.layers import Layer, Mlp, Weights
from fusedops.engine.linear import Linear, QuantizedLinear, apply_into
from fusedops.engine.team import Team
from fusedops.gemm.ops import norm_quantize
from fusedops.norm.ops import add_rms_norm, rms_norm
from fusedops.runtime.registry import trusted_arguments

KvCache = list[tuple[Tensor, Tensor]]


class Stream(NamedTuple):
    """A block's output is added to the residual by the norm after it, so they travel apart.
    Between ranks `x` is a partial sum, and that norm adds those up too.
    """

    batch: Batch
    x: Tensor
    residual: Tensor | None


class Decoder:
    def __init__(
        self, config: ModelConfig, weights: Weights, max_positions: int, team: Team | None = None
    ) -> None:
        self.config, self.weights, self.team = config, weights, team
        self.dtype, self.device = weights.embedding.dtype, weights.embedding.device
        angles = torch.outer(torch.arange(max_positions).float(), config.rope_frequencies)
        self.cos = (angles.cos() * config.rope_scale).to(self.device)
        self.sin = (angles.sin() * config.rope_scale).to(self.device)
        self._has_run = False

    def __call__(self, batches: Sequence[Batch], cache: KvCache) -> Tensor:
        """Append the keys of one batch, or of its two halves, to the cache. Return the logits of
        their `logit_rows`.
        """
        with contextlib.ExitStack() as stack:
            # One checked step shows that the ops accept this model's shapes.
            if self._has_run:
                stack.enter_context(trusted_arguments())
            if self.team and len(batches) > 1:
                stack.enter_context(self.team.overlapping())
            streams = [self.embed(batch) for batch in batches]
            for index, layer in enumerate(self.weights.layers):
                streams = self.run_layer(layer, streams, cache[index], self.config.windows[index])
            logits = self._logits(streams)
        self._has_run = True
        return logits

    def embed(self, batch: Batch) -> Stream:
        table = self.weights.embedding
        if self.team is None:
            x = table[batch.token_ids]
        else:
            rows = batch.token_ids - self.team.shard.rank * len(table)
            clamped = rows.clamp(0, len(table) - 1)
            x = torch.where((rows == clamped)[:, None], table[clamped], 0)
        return self._stream(batch, _scaled(x, self.config.embedding_scale), None)

    def run_layer(
        self, layer: Layer, streams: list[Stream], cache: tuple[Tensor, Tensor], window: int | None
    ) -> list[Stream]:
        streams = [self._attention(stream, layer, cache, window) for stream in streams]
        return [self._mlp(stream, layer) for stream in streams]

    def _attention(
        self, stream: Stream, layer: Layer, cache: tuple[Tensor, Tensor], window: int | None
    ) -> Stream:
        config, batch = self.config, stream.batch
        normed, residual = self._norm(stream, layer.attention_norm, layer.qkv)
        heads = layer.qkv(normed).unflatten(1, (-1, config.head_dim))
        q, k, v = heads.split([config.num_heads, config.num_kv_heads, config.num_kv_heads], dim=1)
        q = norm_rope_append(
            q, k, v, *cache, batch.slots, batch.positions, self.cos, self.sin,
            q_weight=layer.q_norm, k_weight=layer.k_norm, eps=config.norm_eps,
        )  # fmt: skip
        out = paged_attention(
            q, *cache, batch.page_table, batch.cu_seqlens_q, batch.seqlens_k,
            causal=True, plan=batch.plans.get(window), scale=config.attention_scale,
            window=None if window is None else (window - 1, 0),
        )  # fmt: skip
        x = apply_into(layer.out, out.flatten(1), self._target(stream))
        return self._stream(batch, _scaled(x, config.residual_scale), residual)

    def _mlp(self, stream: Stream, layer: Layer) -> Stream:
        mlp = layer.mlp
        if isinstance(mlp, Mlp):
            normed, residual = self._norm(stream, layer.mlp_norm, mlp.gate_up)
            x = mlp(normed, self._target(stream))
        else:
            normed, residual = self._norm(stream, layer.mlp_norm, None)
            x = mlp(normed)
        return self._stream(stream.batch, _scaled(x, self.config.residual_scale), residual)

    def _logits(self, streams: list[Stream]) -> Tensor:
        rows = [
            self._norm(stream, self.weights.final_norm, None)[0].index_select(
                0, stream.batch.logit_rows
            )
            for stream in streams
        ]
        logits = self.weights.head(rows[0] if len(rows) == 1 else torch.cat(rows))
        if self.team:
            logits = self.team.gather_columns(logits)[:, : self.config.vocab_size]
        return _scaled(logits, 1 / self.config.logits_divisor)

    def _norm(self, stream: Stream, gain: Tensor, reader: Linear | None) -> tuple[Any, Tensor]:
        """On one rank its output comes quantized, if the linear that reads it is."""
        (_, x, residual), eps = stream, self.config.norm_eps
        if self.team:
            return self.team.reduce_norm(x, residual, gain, eps)
        if isinstance(reader, QuantizedLinear):
            return norm_quantize(x, residual, gain, eps, reader.weight, reader.act_bits)
        if residual is None:
            return rms_norm(x, gain, eps), x
        return add_rms_norm(x, residual, gain, eps)

    def _target(self, stream: Stream) -> Tensor | None:
        return self.team.target(len(stream.x)) if self.team else None

    def _stream(self, batch: Batch, x: Tensor, residual: Tensor | None) -> Stream:
        if self.team:
            self.team.produced()
        return Stream(batch, x, residual)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
