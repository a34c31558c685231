"""A model's architecture as per-layer specs, whichever family it is from."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusedops.engine.model.attention import AttentionSpec
from fusedops.engine.model.latent_attention import LatentAttentionSpec
from fusedops.engine.model.linear_attention import LinearAttentionSpec
from fusedops.engine.model.mlp import MlpSpec
from fusedops.engine.model.moe import MoeSpec
from fusedops.engine.model.norm import NormSpec
from fusedops.engine.model.weights import WeightLoader


class NormNames(NamedTuple):
    """The checkpoint's name for each norm that a layer has around its two blocks."""

    pre_attention: str | None = None
    post_attention: str | None = None
    pre_mlp: str | None = None
    post_mlp: str | None = None


PRE_NORM = NormNames(pre_attention="input_layernorm", pre_mlp="post_attention_layernorm")
POST_NORM = NormNames(
    post_attention="post_attention_layernorm", post_mlp="post_feedforward_layernorm"
)
SANDWICH_NORM = POST_NORM._replace(
    pre_attention="input_layernorm", pre_mlp="pre_feedforward_layernorm"
)


AnyAttentionSpec = AttentionSpec | LatentAttentionSpec | LinearAttentionSpec


class LayerSpec(NamedTuple):
    attention: AnyAttentionSpec
    mlp: MlpSpec | MoeSpec


@dataclass(frozen=True)
class ModelConfig:
    """Everything that the decoder needs to know about a model, besides its weights."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    tied_embeddings: bool
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    norm_names: NormNames = PRE_NORM
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the model's dtype, before it multiplies
    residual_scale: float = 1.0  # multiplies each block's output
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    # The modules under which a checkpoint may have the embedding and the layers.
    roots: tuple[str, ...] = ("model",)
    draft_modules: tuple[str, ...] = ()  # for multi-token prediction, which the engine doesn't run
    vision_modules: tuple[str, ...] = ()  # nor these

    def root_in(self, loader: WeightLoader) -> str:
        """The one of `roots` that a checkpoint uses."""
        return next((root for root in self.roots if loader.has(f"{root}.norm")), self.roots[0])

    @property
    def blocks(self) -> list[AnyAttentionSpec | MlpSpec | MoeSpec]:
        """The distinct blocks of all layers, and their shared experts."""
        blocks = [block for layer in self.layers for block in layer]
        blocks += [each.shared for each in blocks if isinstance(each, MoeSpec) and each.shared]
        return list(dict.fromkeys(blocks))

    def with_expert_parallelism(self) -> "ModelConfig":
        """The same model, in which ranks divide the experts and not each expert's size."""
        if not any(isinstance(block, MoeSpec) for block in self.blocks):
            raise ValueError("enable_expert_parallel is set, and the model has no experts")
        layers = (
            LayerSpec(attention, replace(mlp, is_expert_parallel=True))
            if isinstance(mlp, MoeSpec)
            else LayerSpec(attention, mlp)
            for attention, mlp in self.layers
        )
        return replace(self, layers=tuple(layers))

    def check_tensor_parallel_size(
        self, world_size: int, k_groups: Collection[tuple[int, int]] = ()
    ) -> None:
        """Raise unless that many ranks can shard the model, listing the sizes that can.

        `k_groups` has the K and the group size of each quantized row-parallel weight.
        """
        blocks = self.blocks

        def obstacle(size: int) -> str | None:
            for block in blocks:
                if reason := block.tp_obstacle(size):
                    return reason
            for k, group_size in sorted(k_groups):
                if size > 1 and k % (size * group_size):
                    return f"a quantized K of {k} into whole groups of {group_size}"
            return None

        if reason := obstacle(world_size):
            most = self.layers[0].attention.num_heads
            sizes = (str(size) for size in range(1, most + 1) if not obstacle(size))
            raise ValueError(
                f"tensor_parallel_size is {world_size}, which doesn't divide {reason}: "
                f"use {', '.join(sizes)}"
            )
