"""The router of a mixture-of-experts block, which chooses each token's experts."""

from dataclasses import dataclass

from torch import Tensor

from fusedops.checkpoints.sharding import whole
from fusedops.engine.model.assignments import Assignment, Assignments
from fusedops.engine.model.linear import DenseLinear
from fusedops.moe.ops import route
from fusedops.runtime.checks import check_range

CORRECTION = "e_score_correction_bias"


@dataclass(frozen=True)
class GroupedRouting:
    """DeepSeek-V3's routing: fp32 logits, sigmoid scores, and a bias that steers the choice."""

    num_groups: int
    top_groups: int
    scale: float

    def check(self, num_experts: int, top_k: int) -> None:
        if self.num_groups < 1 or num_experts % self.num_groups:
            raise ValueError(f"n_group is {self.num_groups}, expected a divisor of {num_experts}")
        check_range("topk_group", self.top_groups, 1, self.num_groups)
        eligible = num_experts // self.num_groups * self.top_groups
        check_range("num_experts_per_tok", top_k, 1, eligible)


@dataclass
class Router:
    gate: DenseLinear
    top_k: int
    renormalize: bool
    grouping: GroupedRouting | None
    correction: Tensor | None  # [E], with grouping

    def state_dict(self) -> dict[str, Tensor]:
        correction = {} if self.correction is None else {CORRECTION: self.correction}
        return self.gate.state_dict() | correction

    def assignments(self, module: str) -> Assignments:
        """Where each of its tensors in a state dict goes."""
        return {
            f"{module}.{name}": Assignment(
                [x], [[whole(size)] for size in x.shape], must_be_finite=True
            )
            for name, x in self.state_dict().items()
        }

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's routing weights and expert ids, both [T, top_k]."""
        if self.grouping is None:
            return route(self.gate(x), self.top_k, renormalize=self.renormalize)
        return route(
            self.gate(x.float()), self.top_k, scoring="sigmoid", renormalize=self.renormalize,
            bias=self.correction, num_groups=self.grouping.num_groups,
            top_groups=self.grouping.top_groups, scale=self.grouping.scale,
        )  # fmt: skip
