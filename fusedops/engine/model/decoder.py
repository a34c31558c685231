"""The decoder-only transformer that serves every supported family."""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops.checkpoints.sharding import whole
from fusedops.engine.model.assignments import Assignment, Assignments
from fusedops.engine.model.attention import Attention
from fusedops.engine.model.batch import Batch, LayerCache
from fusedops.engine.model.config import ModelConfig
from fusedops.engine.model.latent_attention import LatentAttention
from fusedops.engine.model.layer import DecoderLayer, scaled
from fusedops.engine.model.linear_attention import LinearAttention
from fusedops.engine.model.residual import ResidualStream
from fusedops.engine.model.weights import WeightLoader
from fusedops.loss.ops import linear_logits
from fusedops.runtime.pdl import constant_weights
from fusedops.runtime.registry import trusted_arguments

KvCache = list[LayerCache]

_LM_HEAD = "lm_head"


def _outer_modules(root: str) -> tuple[str, str]:
    """The names of the embedding and the final norm."""
    return f"{root}.embed_tokens", f"{root}.norm"


def outer_tensor_names(config: ModelConfig, loader: WeightLoader) -> dict[str, str]:
    """Map each tensor outside the layers to the name that the checkpoint stores it under."""
    embedding, final_norm = _outer_modules(config.root_in(loader))
    names = {module: module for module in (embedding, final_norm, _LM_HEAD)}
    tables = [module for module in (embedding, _LM_HEAD) if loader.has(module)]
    if config.tied_embeddings and len(tables) < 2:
        # A tied checkpoint may keep its one table under either name.
        names[embedding] = tables[0] if tables else embedding
        del names[_LM_HEAD]
    return {f"{module}.weight": f"{stored}.weight" for module, stored in names.items()}


class Embedding:
    """This rank's rows of the token embedding, which starts a residual stream."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        module, _ = _outer_modules(config.root_in(loader))
        name = outer_tensor_names(config, loader)[f"{module}.weight"]
        self.weight = loader.vocabulary_table(name, config.vocab_size, config.hidden_size)
        self._tp_group = loader.tp_group
        self._has_post_norms = config.norm_names.post_attention is not None
        self._scale = config.embedding_scale
        if config.rounds_embedding_scale:
            self._scale = torch.tensor(self._scale, dtype=self.weight.dtype).item()

    def __call__(self, batch: Batch) -> ResidualStream:
        if self._tp_group is None:
            x = self.weight[batch.token_ids]
        else:
            rows = batch.token_ids - self._tp_group.shard.rank * len(self.weight)
            clamped = rows.clamp(0, len(self.weight) - 1)
            x = torch.where((rows == clamped)[:, None], self.weight[clamped], 0)
        return ResidualStream(batch, scaled(x, self._scale), self._tp_group, self._has_post_norms)


class Decoder:
    """This rank's part of a causal language model, from token ids to logits."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        self.config, self.shard, self.tp_group = config, loader.shard, loader.tp_group
        self.embed_tokens = Embedding(config, loader)
        table = self.embed_tokens.weight
        self.dtype, self.device = table.dtype, table.device
        source = outer_tensor_names(config, loader).get(f"{_LM_HEAD}.weight", table)
        self.lm_head = loader.lm_head(source, config.vocab_size, config.hidden_size)
        self._head_is_from_table = source is table
        self._root = config.root_in(loader)
        _, final_norm = _outer_modules(self._root)
        self.norm = config.norm.load(loader, final_norm, whole(config.hidden_size))
        self.layers = [DecoderLayer.load(config, loader, i) for i in range(len(config.layers))]
        self._has_run = False

    @property
    def paged_blocks(self) -> list[Attention | LatentAttention]:
        """The attention blocks that keep a KV cache."""
        blocks = (layer.self_attn for layer in self.layers)
        return [block for block in blocks if not isinstance(block, LinearAttention)]

    @property
    def bytes_per_token(self) -> int:
        """The bytes of weights that decoding one token reads."""
        blocks = (block for layer in self.layers for block in (layer.self_attn, layer.mlp))
        return self.lm_head.nbytes + sum(block.bytes_per_token for block in blocks)

    @functools.cached_property
    def weight_assignments(self) -> Assignments:
        """Where each tensor of the model's state dict in transformers goes."""
        table, hidden = self.embed_tokens.weight, whole(self.config.hidden_size)
        dims = [[self.shard.vocabulary(self.config.vocab_size)], [hidden]]
        embedding, head = Assignment([table], dims), Assignment([self.lm_head], dims)
        if self._is_tied():
            embedding = head = Assignment([table, self.lm_head], dims)
        table_name, norm_name = _outer_modules(self._root)
        where = {table_name: embedding, _LM_HEAD: head, norm_name: self.norm.assignment(hidden)}
        where = {f"{module}.weight": assignment for module, assignment in where.items()}
        for layer in self.layers:
            where |= layer.assignments(self.shard)
        # A multimodal model and its text model name the same weights differently.
        return {
            name.replace(self._root, root, 1): assignment
            for root in self.config.roots
            for name, assignment in where.items()
        }

    def _is_tied(self) -> bool:
        """As in transformers, a tied checkpoint with both tables is tied if they are equal."""
        if self._head_is_from_table or not self.config.tied_embeddings:
            return self._head_is_from_table
        head = self.lm_head.float_weight()
        return head is None or torch.equal(head, self.embed_tokens.weight)

    def __call__(self, batches: Sequence[Batch], cache: KvCache) -> Tensor:
        """Run one batch or two micro-batches, and return the logits of their `logit_rows`."""
        return self.logits(self.hidden_states(batches, cache))

    def hidden_states(self, batches: Sequence[Batch], cache: KvCache) -> Tensor:
        """Append the batches' KV to the cache, and return the final norm of their `logit_rows`."""
        with contextlib.ExitStack() as stack:
            # One checked step shows that the ops accept this model's shapes.
            if self._has_run:
                stack.enter_context(trusted_arguments())
            if self.tp_group and len(batches) > 1:
                stack.enter_context(self.tp_group.overlapping())
            stack.enter_context(constant_weights(self.embed_tokens.weight))
            streams = [self.embed_tokens(batch) for batch in batches]
            for layer, layer_cache in zip(self.layers, cache, strict=True):
                layer(streams, layer_cache)
            rows = [self._final_norm(stream) for stream in streams]
        self._has_run = True
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def logits(self, hidden_states: Tensor, in_fp32: bool = False) -> Tensor:
        """Apply the LM head. Every rank gets the whole vocabulary.

        Under `in_fp32`, a float head's logits are never rounded to 16 bits.
        """
        if in_fp32 and (weight := self.lm_head.float_weight()) is not None:
            logits = linear_logits(hidden_states, weight)
        else:
            logits = self.lm_head(hidden_states)
            logits = logits.float() if in_fp32 else logits
        if self.tp_group:
            logits = self.tp_group.all_gather_columns(logits)[:, : self.config.vocab_size]
        logits = scaled(logits, self.config.logit_scale)
        softcap = self.config.logit_softcap
        return logits if softcap is None else torch.tanh(logits / softcap) * softcap

    def describe_non_finite(self) -> str:
        """Say what can have made this model's logits NaN or infinite, and what to do."""
        if self.dtype == torch.float16:
            cause = "float16 overflowed (use dtype bfloat16 or float32), or a weight is not finite"
        else:
            cause = "the checkpoint has a weight that is not finite, or far too large"
        return f"the model's logits are NaN or infinite: {cause}"

    def _final_norm(self, stream: ResidualStream) -> Tensor:
        # In floats, so that a quantized head quantizes only the rows that it needs.
        normed = stream.read(self.norm, None)
        assert isinstance(normed, Tensor)
        return normed.index_select(0, stream.batch.logit_rows)
