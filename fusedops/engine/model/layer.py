"""One decoder layer: an attention block and an MLP block, each with its norms."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fusedops.checkpoints.sharding import Shard, whole
from fusedops.engine.model.assignments import Assignments
from fusedops.engine.model.attention import Attention
from fusedops.engine.model.batch import LayerCache
from fusedops.engine.model.config import ModelConfig
from fusedops.engine.model.latent_attention import LatentAttention
from fusedops.engine.model.linear import Linear
from fusedops.engine.model.linear_attention import LinearAttention
from fusedops.engine.model.mlp import Mlp
from fusedops.engine.model.moe import Moe
from fusedops.engine.model.norm import RmsNorm
from fusedops.engine.model.residual import ResidualStream
from fusedops.engine.model.weights import WeightLoader


@dataclass
class DecoderLayer:
    config: ModelConfig
    name: str  # in the checkpoint
    norms: tuple[RmsNorm | None, ...]  # in the order of `NormNames`
    self_attn: Attention | LatentAttention | LinearAttention
    mlp: Mlp | Moe

    @classmethod
    def load(cls, config: ModelConfig, loader: WeightLoader, index: int) -> "DecoderLayer":
        spec, hidden = config.layers[index], config.hidden_size
        name = f"{config.root_in(loader)}.layers.{index}"
        norms = tuple(
            config.norm.load(loader, f"{name}.{norm}", whole(hidden)) if norm else None
            for norm in config.norm_names
        )
        self_attn = spec.attention.load(loader, name, config.norm)
        return cls(config, name, norms, self_attn, spec.mlp.load(loader, name))

    def named_weights(self) -> dict[str, Linear | Tensor]:
        """The layer's weights, under their full names in a quantized folder."""
        assert isinstance(self.self_attn, Attention | LinearAttention)
        weights = self.self_attn.named_weights() | self.mlp.named_weights()
        for name, norm in zip(self.config.norm_names, self.norms, strict=True):
            if norm:
                weights[f"{name}.weight"] = norm.stored_weight
        return {f"{self.name}.{name}": weight for name, weight in weights.items()}

    def assignments(self, shard: Shard) -> Assignments:
        """Where each of the layer's tensors in a state dict goes."""
        where = self.self_attn.assignments(self.name, shard) | self.mlp.assignments(
            self.name, shard
        )
        for name, norm in zip(self.config.norm_names, self.norms, strict=True):
            if norm:
                where[f"{self.name}.{name}.weight"] = norm.assignment(
                    whole(self.config.hidden_size)
                )
        return where

    def __call__(self, streams: Sequence[ResidualStream], cache: LayerCache) -> None:
        """Advance each micro-batch. They take turns by block, so that their AllReduces overlap."""
        pre_attention, post_attention, pre_mlp, post_mlp = self.norms
        scale = self.config.residual_scale
        for stream in streams:
            x = stream.read(pre_attention, self.self_attn.input_linear)
            x = self.self_attn(x, stream.batch, cache, stream.output_buffer())
            stream.push(scaled(x, scale), post_attention)
        for stream in streams:
            x = self.mlp(stream.read(pre_mlp, self.mlp.input_linear), stream.output_buffer())
            stream.push(scaled(x, scale), post_mlp)


def scaled(x: Tensor, factor: float) -> Tensor:
    """Multiply by `factor`, with no launch if it is 1."""
    return x if factor == 1 else x * factor
