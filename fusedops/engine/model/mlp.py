"""The dense gated MLP block."""

from dataclasses import dataclass

from torch import Tensor

from fusedops.checkpoints.sharding import Modules, Shard, Span, whole
from fusedops.engine.model.assignments import Assignments, linear_assignments
from fusedops.engine.model.linear import Activation, Linear
from fusedops.engine.model.weights import WeightLoader
from fusedops.engine.parallel.overlap import GemmShape


def _gate_up_layouts(inner: Span) -> list[Modules]:
    return [{"gate_proj": [inner], "up_proj": [inner]}, {"gate_up_proj": [inner, inner]}]


@dataclass(frozen=True)
class MlpSpec:
    """One layer's gated MLP, before sharding. Ranks divide its intermediate size."""

    hidden_size: int
    intermediate_size: int
    activation: str = "silu"  # as `swiglu` names it
    bias: bool = False
    name: str = "mlp"  # within its layer

    def tp_obstacle(self, world_size: int) -> str | None:
        """Name the size that `world_size` ranks can't divide, if there is one."""
        size = self.intermediate_size
        return f"an intermediate size of {size}" if size % world_size else None

    @property
    def row_parallel_k(self) -> int:
        """The K of the projection that ranks split along K."""
        return self.intermediate_size

    def gemm_shapes(self, shard: Shard) -> list[GemmShape]:
        size = shard.part(self.intermediate_size).length
        return [(2 * size, self.hidden_size), (self.hidden_size, size)]

    def activations_per_token(self, shard: Shard) -> int:
        """How many intermediate values the block holds at once for one token."""
        return 3 * shard.part(self.intermediate_size).length

    def load(self, loader: WeightLoader, layer: str) -> "Mlp":
        prefix, hidden = f"{layer}.{self.name}", whole(self.hidden_size)
        inner = loader.shard.part(self.intermediate_size)
        return Mlp(
            self,
            gate_up_proj=loader.linear(prefix, _gate_up_layouts(inner), hidden, self.bias),
            down_proj=loader.linear(prefix, [{"down_proj": [hidden]}], inner, self.bias),
        )


@dataclass
class Mlp:
    """This rank's slice of one layer's MLP. Across ranks its output is a partial sum."""

    spec: MlpSpec
    gate_up_proj: Linear
    down_proj: Linear

    @property
    def input_linear(self) -> Linear:
        return self.gate_up_proj

    @property
    def bytes_per_token(self) -> int:
        return self.gate_up_proj.nbytes + self.down_proj.nbytes

    def named_weights(self) -> dict[str, Linear | Tensor]:
        """The block's weights, under their names in a quantized folder."""
        name = self.spec.name
        return {f"{name}.gate_up_proj": self.gate_up_proj, f"{name}.down_proj": self.down_proj}

    def assignments(self, layer: str, shard: Shard) -> Assignments:
        """Where each of the block's tensors in a state dict goes."""
        prefix, bias = f"{layer}.{self.spec.name}", self.spec.bias
        hidden = whole(self.spec.hidden_size)
        inner = shard.part(self.spec.intermediate_size)
        where = linear_assignments(self.gate_up_proj, prefix, _gate_up_layouts(inner), hidden, bias)
        return where | linear_assignments(
            self.down_proj, prefix, [{"down_proj": [hidden]}], inner, bias
        )

    def __call__(self, x: Activation, out: Tensor | None = None) -> Tensor:
        gated = self.gate_up_proj.gated(x, self.spec.activation, self.down_proj)
        return self.down_proj(gated, out)
