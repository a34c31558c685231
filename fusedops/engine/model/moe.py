"""The mixture-of-experts block: a router and gated MLP experts."""

from dataclasses import dataclass
from itertools import product

from torch import Tensor

from fusedops.engine.model.linear import Activation, DenseLinear, ExpertLinear, Linear, run_experts
from fusedops.engine.model.slots import Slot, Slots, bias_holders
from fusedops.engine.model.weights import WeightLoader
from fusedops.engine.parallel.overlap import GemmShape
from fusedops.engine.parallel.sharding import Shard, whole
from fusedops.moe.ops import route
from fusedops.runtime.checks import check_range

# transformers writes an MoE block in any of these ways, depending on the family and the version.
_ROUTERS = ("gate", "router.layer", "router")
_STACKED_EXPERTS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)
SEPARATE_EXPERTS = {
    "mlp": ("gate_proj", "up_proj", "down_proj"),
    "block_sparse_moe": ("w1", "w3", "w2"),
}


@dataclass(frozen=True)
class MoeSpec:
    """One layer's experts, before sharding. Ranks divide each expert's intermediate size."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    renormalize: bool = True
    activation: str = "silu"  # as `fused_moe` names it
    bias: bool = False  # on the router and on both projections
    interleaved: bool = False  # gate and up alternate along N
    transposed: bool = False  # float checkpoints hold [E, K, N]

    def __post_init__(self) -> None:
        check_range("num_experts_per_tok", self.top_k, 1, self.num_experts)

    def tp_obstacle(self, world_size: int) -> str | None:
        """Name the size that `world_size` ranks can't divide, if there is one."""
        size = self.intermediate_size
        return f"the experts' intermediate size of {size}" if size % world_size else None

    @property
    def row_parallel_k(self) -> int:
        """The K of the projection that ranks split along K."""
        return self.intermediate_size

    def gemm_shapes(self, shard: Shard) -> list[GemmShape]:
        """The shapes of dense GEMMs that do as much work as the grouped ones."""
        size = self.top_k * shard.part(self.intermediate_size).length
        return [(2 * size, self.hidden_size), (self.hidden_size, size)]

    def activations_per_token(self, shard: Shard) -> int:
        """How many intermediate values the block holds at once for one token."""
        return self.top_k * (3 * shard.part(self.intermediate_size).length + self.hidden_size)

    def load(self, loader: WeightLoader, layer: str) -> "Moe":
        places = [(block, router) for block in SEPARATE_EXPERTS for router in _ROUTERS]
        block, router = next(
            (place for place in places if loader.has(".".join((layer, *place)))),
            places[0],
        )
        name, experts = f"{layer}.{block}.{router}", whole(self.num_experts)
        gate = DenseLinear(
            loader.router(name, self.num_experts, self.hidden_size),
            loader.tensor(f"{name}.bias", experts) if self.bias else None,
        )
        # Routing ranks a NaN last, so unlike any other it would never reach the logits.
        if not all(tensor.isfinite().all() for tensor in gate.state_dict().values()):
            raise ValueError(f"the router {name} holds an infinity or a NaN")
        gate_up, down = self._load_experts(loader, layer, block)
        if type(gate_up) is not type(down):
            raise ValueError(
                f"only one of the two projections of {layer}.{block}'s experts is quantized, "
                "which is not supported"
            )
        return Moe(self, gate, gate_up, down)

    def _load_experts(
        self, loader: WeightLoader, layer: str, block: str
    ) -> tuple[ExpertLinear, ExpertLinear]:
        prefix, count, hidden = f"{layer}.{block}", self.num_experts, whole(self.hidden_size)
        inner = loader.shard.part(self.intermediate_size)
        # Only stacked checkpoints have the other layouts.
        is_plain = not (self.bias or self.interleaved or self.transposed)
        for names in _STACKED_EXPERTS:
            gate_up, down = (f"{prefix}.{name}" for name in names)
            if not is_plain or loader.has(gate_up) or loader.has(down):
                n = [loader.shard.part(inner.size, 2)] if self.interleaved else [inner, inner]
                return (
                    loader.stacked_experts(gate_up, count, n, hidden, self.bias, self.transposed),
                    loader.stacked_experts(
                        down, count, [hidden], inner, self.bias, self.transposed
                    ),
                )
        gate, up, down = SEPARATE_EXPERTS[block]
        experts = [f"{prefix}.experts.{index}" for index in range(count)]
        gates_and_ups = {f"{expert}.{name}": [inner] for expert in experts for name in (gate, up)}
        downs = {f"{expert}.{down}": [hidden] for expert in experts}
        return (
            loader.separate_experts(gates_and_ups, count, hidden),
            loader.separate_experts(downs, count, inner),
        )


@dataclass
class Moe:
    """This rank's slice of one layer's experts. Across ranks its output is a partial sum."""

    spec: MoeSpec
    gate: DenseLinear  # the router
    gate_up_proj: ExpertLinear
    down_proj: ExpertLinear

    @property
    def input_linear(self) -> Linear:
        return self.gate

    @property
    def bytes_per_token(self) -> int:
        one_expert = (self.gate_up_proj.nbytes + self.down_proj.nbytes) // self.spec.num_experts
        return self.gate.nbytes + self.spec.top_k * one_expert

    def named_weights(self) -> dict[str, Linear | Tensor]:
        """The block's weights, under their names in a quantized folder."""
        return {
            "mlp.gate": self.gate,
            "mlp.experts.gate_up_proj": self.gate_up_proj,
            "mlp.experts.down_proj": self.down_proj,
        }

    def slots(self, layer: str, shard: Shard) -> Slots:
        """Where each of the block's tensors goes, under every name that transformers gives it."""
        spec, slots = self.spec, {}
        experts, hidden = [whole(spec.num_experts)], [whole(spec.hidden_size)]
        inner = shard.part(spec.intermediate_size)
        n = [shard.part(inner.size, 2)] if spec.interleaved else [inner, inner]
        stacked = (self.gate_up_proj, n, hidden), (self.down_proj, hidden, [inner])
        for block, router in product(SEPARATE_EXPERTS, _ROUTERS):
            for name, tensor in self.gate.state_dict().items():
                dims = [experts, hidden][: tensor.ndim]
                slots[f"{block}.{router}.{name}"] = Slot([tensor], dims, must_be_finite=True)
        for block, names in product(SEPARATE_EXPERTS, _STACKED_EXPERTS):
            for name, (linear, rows, k) in zip(names, stacked, strict=True):
                dims = [experts, rows, k]
                slots[f"{block}.{name}"] = Slot([linear], dims, is_transposed=spec.transposed)
                if spec.bias:
                    slots[f"{block}.{name}_bias"] = Slot(bias_holders(linear), dims[:2])
        if not (spec.interleaved or spec.transposed):
            separate = (
                (self.gate_up_proj, [[inner], hidden], 0),
                (self.gate_up_proj, [[inner], hidden], inner.length),
                (self.down_proj, [hidden, [inner]], 0),
            )
            for block, expert in product(SEPARATE_EXPERTS, range(spec.num_experts)):
                for name, (linear, dims, row) in zip(
                    SEPARATE_EXPERTS[block], separate, strict=True
                ):
                    slot = Slot([linear], dims, row, expert)
                    slots[f"{block}.experts.{expert}.{name}.weight"] = slot
        return {f"{layer}.{name}": slot for name, slot in slots.items()}

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's routing weights and expert ids, both [T, top_k]."""
        return route(self.gate(x), self.spec.top_k, renormalize=self.spec.renormalize)

    def __call__(self, x: Activation, out: Tensor | None = None) -> Tensor:
        assert isinstance(x, Tensor)
        return run_experts(
            x, self.gate_up_proj, self.down_proj, self.route(x),
            self.spec.activation, self.spec.interleaved,
        )  # fmt: skip
