# mypy: disable-error-code="valid-type"
"""The interface of a reader of quantized checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from fusedops.engine.loading.checkpoint import Checkpoint
from fusedops.engine.model.weights import Modules
from fusedops.engine.parallel.sharding import Span
from fusedops.gemm.ops import QuantizedWeight


class SchemeReader(ABC):
    """Reads one scheme's weights, already sliced for this rank and still on the CPU."""

    quant_method: ClassVar[str]  # as config.json names the scheme
    act_bits: int  # what the checkpoint was made for

    @abstractmethod
    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        """Check the scheme's settings before any weight is fetched, refusing others by name."""

    @abstractmethod
    def is_quantized(self, checkpoint: Checkpoint, module: str) -> bool:
        """Whether this module's weight is quantized, rather than left in floats."""

    @abstractmethod
    def read(
        self, checkpoint: Checkpoint, modules: Modules, k: Span, num_experts: int | None = None
    ) -> QuantizedWeight | None:
        """Concatenate quantized modules along N, or return None if they can't share one GEMM.

        With `num_experts`, each expert's modules come in turn, and the weight is [E, N, K].
        """

    def read_stacked(
        self, checkpoint: Checkpoint, module: str, num_experts: int, n: Sequence[Span], k: Span
    ) -> QuantizedWeight:
        """Read one quantized module that holds all experts, as [E, N, K]."""
        raise ValueError(
            f"{checkpoint.folder}: {module} stacks its experts, "
            f"which is not supported for {self.quant_method}"
        )

    @abstractmethod
    def k_groups(self, checkpoint: Checkpoint, sizes: Collection[int]) -> set[tuple[int, int]]:
        """Pair each row-parallel K in `sizes` with the group size that sharding must not cut."""
