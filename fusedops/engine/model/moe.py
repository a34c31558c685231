"""The mixture-of-experts block: a router and gated MLP experts."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from fusedops.checkpoints.names import SEPARATE_EXPERTS
from fusedops.checkpoints.sharding import Shard, Span, whole
from fusedops.engine.model.assignments import Assignment, Assignments, bias_holders
from fusedops.engine.model.linear import Activation, DenseLinear, ExpertLinear, Linear, run_experts
from fusedops.engine.model.mlp import Mlp, MlpSpec
from fusedops.engine.model.router import CORRECTION, GroupedRouting, Router
from fusedops.engine.model.weights import WeightLoader
from fusedops.engine.parallel.overlap import GemmShape
from fusedops.runtime.checks import check_range

# transformers writes an MoE block in any of these ways, depending on the family and the version.
_ROUTERS = ("gate", "router.layer", "router")
_STACKED_EXPERTS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)
SHARED_GATE = "mlp.shared_expert_gate"


@dataclass(frozen=True)
class MoeSpec:
    """One layer's experts, before sharding. Ranks divide each expert, or else the experts."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    renormalize: bool = True
    activation: str = "silu"  # as `fused_moe` names it
    bias: bool = False  # on the router and on both projections
    interleaved: bool = False  # gate and up alternate along N
    transposed: bool = False  # float checkpoints hold [E, K, N]
    grouping: GroupedRouting | None = None
    shared: MlpSpec | None = None  # experts that every token goes through
    gates_shared: bool = False  # a sigmoid of one more projection scales their output
    is_expert_parallel: bool = False

    def __post_init__(self) -> None:
        check_range("num_experts_per_tok", self.top_k, 1, self.num_experts)
        if self.grouping:
            self.grouping.check(self.num_experts, self.top_k)

    def tp_obstacle(self, world_size: int) -> str | None:
        """Name the size that `world_size` ranks can't divide, if there is one."""
        if self.is_expert_parallel:
            return f"{self.num_experts} experts" if self.num_experts % world_size else None
        size = self.intermediate_size
        return f"the experts' intermediate size of {size}" if size % world_size else None

    @property
    def row_parallel_k(self) -> int:
        """The K of the projection that ranks split along K, or 0 if they split none."""
        return 0 if self.is_expert_parallel else self.intermediate_size

    def spans(self, shard: Shard) -> tuple[Span, Span, list[Span]]:
        """This rank's share of the experts, of their intermediate size, and of gate and up's N."""
        of_experts, of_each = (shard, Shard()) if self.is_expert_parallel else (Shard(), shard)
        inner = of_each.part(self.intermediate_size)
        n = [of_each.part(inner.size, 2)] if self.interleaved else [inner, inner]
        return of_experts.part(self.num_experts), inner, n

    def gemm_shapes(self, shard: Shard) -> list[GemmShape]:
        """The shapes of dense GEMMs that do as much work as the grouped ones."""
        size = self.top_k * shard.part(self.intermediate_size).length
        return [(2 * size, self.hidden_size), (self.hidden_size, size)]

    def activations_per_token(self, shard: Shard) -> int:
        """How many intermediate values the block holds at once for one token."""
        _, inner, _ = self.spans(shard)
        routed = self.top_k * (3 * inner.length + self.hidden_size)
        return routed + (self.shared.activations_per_token(shard) if self.shared else 0)

    def load(self, loader: WeightLoader, layer: str) -> "Moe":
        places = [(block, router) for block in SEPARATE_EXPERTS for router in _ROUTERS]
        block, router_name = next(
            (place for place in places if loader.has(".".join((layer, *place)))),
            places[0],
        )
        router = self._load_router(loader, f"{layer}.{block}.{router_name}")
        gate_up, down = self._load_experts(loader, layer, block)
        if type(gate_up) is not type(down):
            raise ValueError(
                f"only one of the two projections of {layer}.{block}'s experts is quantized, "
                "which is not supported"
            )
        shared = self.shared.load(loader, layer) if self.shared else None
        moe = Moe(self, router, gate_up, down, self.spans(loader.shard)[0], shared)
        if self.gates_shared:
            name, hidden = f"{layer}.{SHARED_GATE}", whole(self.hidden_size)
            moe.shared_gate = DenseLinear(loader.float_weight(name, whole(1), hidden))
        return moe

    def _load_router(self, loader: WeightLoader, name: str) -> Router:
        experts, dtype = whole(self.num_experts), torch.float32 if self.grouping else None
        gate = DenseLinear(
            loader.float_weight(name, experts, whole(self.hidden_size), dtype),
            loader.tensor(f"{name}.bias", experts) if self.bias else None,
        )
        correction = None
        if self.grouping:
            correction = loader.tensor(f"{name}.{CORRECTION}", experts, dtype=dtype)
        router = Router(gate, self.top_k, self.renormalize, self.grouping, correction)
        # Routing ranks a NaN last, so unlike any other it would never reach the logits.
        if not all(tensor.isfinite().all() for tensor in router.state_dict().values()):
            raise ValueError(f"the router {name} holds an infinity or a NaN")
        return router

    def _load_experts(
        self, loader: WeightLoader, layer: str, block: str
    ) -> tuple[ExpertLinear, ExpertLinear]:
        prefix, hidden = f"{layer}.{block}", whole(self.hidden_size)
        own, inner, n = self.spans(loader.shard)
        # Only stacked checkpoints have the other layouts.
        is_plain = not (self.bias or self.interleaved or self.transposed)
        for names in _STACKED_EXPERTS:
            gate_up, down = (f"{prefix}.{name}" for name in names)
            if not is_plain or loader.has(gate_up) or loader.has(down):
                return (
                    loader.stacked_experts(gate_up, own, n, hidden, self.bias, self.transposed),
                    loader.stacked_experts(down, own, [hidden], inner, self.bias, self.transposed),
                )
        gate, up, down = SEPARATE_EXPERTS[block]
        every = [f"{prefix}.experts.{index}" for index in range(self.num_experts)]
        experts = every[own.as_slice()]
        loader.skip(*set(every).difference(experts))
        gates_and_ups = {f"{expert}.{name}": [inner] for expert in experts for name in (gate, up)}
        downs = {f"{expert}.{down}": [hidden] for expert in experts}
        return (
            loader.separate_experts(gates_and_ups, own.length, hidden),
            loader.separate_experts(downs, own.length, inner),
        )


@dataclass
class Moe:
    """This rank's slice of one layer's experts. Across ranks its output is a partial sum."""

    spec: MoeSpec
    router: Router
    gate_up_proj: ExpertLinear
    down_proj: ExpertLinear
    experts: Span  # those that this rank holds
    shared: Mlp | None
    shared_gate: DenseLinear | None = None

    @property
    def input_linear(self) -> Linear:
        return self.router.gate

    @property
    def bytes_per_token(self) -> int:
        one_expert = (self.gate_up_proj.nbytes + self.down_proj.nbytes) // self.spec.num_experts
        shared = self.shared.bytes_per_token if self.shared else 0
        return self.router.gate.nbytes + self.spec.top_k * one_expert + shared

    def named_weights(self) -> dict[str, Linear | Tensor]:
        """The block's weights, under their names in a quantized folder."""
        return {
            **{f"mlp.gate.{name}": tensor for name, tensor in self.router.state_dict().items()},
            "mlp.experts.gate_up_proj": self.gate_up_proj,
            "mlp.experts.down_proj": self.down_proj,
            **(self.shared.named_weights() if self.shared else {}),
            **({SHARED_GATE: self.shared_gate} if self.shared_gate else {}),
        }

    def assignments(self, layer: str, shard: Shard) -> Assignments:
        """Where each of the block's tensors goes, under every name that transformers gives it."""
        spec, hidden = self.spec, [whole(self.spec.hidden_size)]
        own, inner, n = spec.spans(shard)
        where: Assignments = {}
        stacked = (self.gate_up_proj, n, hidden), (self.down_proj, hidden, [inner])
        for block, router in product(SEPARATE_EXPERTS, _ROUTERS):
            where |= self.router.assignments(f"{block}.{router}")
        for block, names in product(SEPARATE_EXPERTS, _STACKED_EXPERTS):
            for name, (linear, rows, k) in zip(names, stacked, strict=True):
                dims = [[own], rows, k]
                where[f"{block}.{name}"] = Assignment([linear], dims, is_transposed=spec.transposed)
                if spec.bias:
                    where[f"{block}.{name}_bias"] = Assignment(bias_holders(linear), dims[:2])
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
                    holders = [linear] if 0 <= expert - own.start < own.length else []
                    assignment = Assignment(holders, dims, row, expert - own.start)
                    where[f"{block}.experts.{expert}.{name}.weight"] = assignment
        if self.shared_gate:
            where[f"{SHARED_GATE}.weight"] = Assignment([self.shared_gate], [[whole(1)], hidden])
        shared = self.shared.assignments(layer, shard) if self.shared else {}
        return {f"{layer}.{name}": assignment for name, assignment in where.items()} | shared

    def __call__(self, x: Activation, out: Tensor | None = None) -> Tensor:
        assert isinstance(x, Tensor)
        weights, ids = self.router(x)
        if self.experts.start:
            ids -= self.experts.start  # `fused_moe` skips the ids that then fall outside
        routed = run_experts(
            x, self.gate_up_proj, self.down_proj, (weights, ids),
            self.spec.activation, self.spec.interleaved,
        )  # fmt: skip
        if self.shared and self.shared_gate:
            return torch.addcmul(routed, self.shared(x), self.shared_gate(x).sigmoid(), out=out)
        return torch.add(routed, self.shared(x), out=out) if self.shared else routed
