# mypy: disable-error-code="valid-type,attr-defined"
"""The interface of a reader of quantized checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from fusedops.checkpoints.errors import require
from fusedops.checkpoints.schemes.layer import StoredLayer, TensorSource
from fusedops.checkpoints.sharding import Modules, Span, whole
from fusedops.gemm.ops import (
    QuantizedWeight,
    can_concatenate,
    concatenate_weights,
    has_tensor_cores,
    stack_weights,
    supported_act_bits,
)

if TYPE_CHECKING:
    from fusedops.checkpoints.checkpoint import Checkpoint


class SchemeReader(ABC):
    """Reads one scheme's weights, already sliced for this rank and still on the CPU."""

    quant_method: ClassVar[str]  # as config.json names the scheme
    # A module with one of these tensors is quantized, so an ignore list needs no reading.
    marker_keys: ClassVar[tuple[str, ...]]
    # What most of the weights are, as `quantize_weight` names it, and what they were made for.
    weight_format: str
    act_bits: int = 16
    k_unit: int = 1  # ranks may cut K only at multiples of this

    @abstractmethod
    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        """Check the scheme's settings before any weight is fetched, refusing others by name."""

    @abstractmethod
    def shape_of(self, layer: StoredLayer) -> tuple[int, ...]:
        """The weight's N and K by its tensors alone, after E if they stack experts."""

    @abstractmethod
    def decode(self, layer: StoredLayer, n: Sequence[Span], k: Span) -> QuantizedWeight:
        """Read the rows in `n`, and the columns in `k` or else all of them."""

    def decode_stacked(
        self, layer: StoredLayer, num_experts: int, n: Sequence[Span], k: Span
    ) -> QuantizedWeight:
        """As `decode`, for tensors that hold all experts."""
        key = next(key for key in self.marker_keys if key in layer)
        layer.fail(key, f"stacks its experts, which is not supported for {self.quant_method}")

    def layer(self, source: TensorSource, module: str) -> StoredLayer:
        return StoredLayer(source, f"{module.removesuffix('.weight')}.")

    def is_quantized(self, source: TensorSource, module: str) -> bool:
        """Whether this module's weight is quantized, rather than left in floats."""
        return any(key in self.layer(source, module) for key in self.marker_keys)

    def read_alone(self, layer: StoredLayer) -> QuantizedWeight:
        """Read a whole weight whose shape no model has given."""
        *experts, n, k = self.shape_of(layer)
        if experts:
            return self.decode_stacked(layer, experts[0], [whole(n)], whole(k))
        return self.decode(layer, [whole(n)], whole(k))

    def read(
        self, source: TensorSource, modules: Modules, k: Span, num_experts: int | None = None
    ) -> QuantizedWeight | None:
        """Concatenate quantized modules along N, or return None if they can't share one GEMM.

        With `num_experts`, each expert's modules come in turn, and the weight is [E, N, K].
        """
        parts = [self.decode(self.layer(source, name), n, k) for name, n in modules.items()]
        if num_experts is None:
            if len(parts) > 1 and not can_concatenate(parts):
                return None
            return _sharded(parts[0] if len(parts) == 1 else concatenate_weights(parts), k)
        count = len(parts) // num_experts
        try:
            experts = [
                concatenate_weights(parts[i : i + count]) for i in range(0, len(parts), count)
            ]
            stacked = stack_weights(experts)
        except ValueError:
            return None
        return _sharded(stacked, k)

    def read_stacked(
        self, source: TensorSource, module: str, num_experts: int, n: Sequence[Span], k: Span
    ) -> QuantizedWeight:
        """Read one quantized module that holds all experts, as [E, N, K]."""
        return _sharded(self.decode_stacked(self.layer(source, module), num_experts, n, k), k)

    def k_groups(self, checkpoint: "Checkpoint", sizes: Collection[int]) -> set[tuple[int, int]]:
        """Pair each row-parallel K in `sizes` with the group size that sharding must not cut."""
        return {(k, self.k_unit) for k in sizes}

    def choose_act_bits(
        self, weight: QuantizedWeight, device: torch.device, requested: int | None
    ) -> int:
        """Return the requested bits, or those that the weight was made for if they pay here."""
        if requested is None:
            return weight.act_bits if has_tensor_cores(weight, weight.act_bits, device) else 16
        if requested not in (supported := supported_act_bits(weight)):
            raise ValueError(
                f"this {self.quant_method} checkpoint's {weight.format} weights can't run with "
                f"{requested}-bit activations; use {' or '.join(map(str, supported))} bits"
            )
        return requested

    def _require(self, what: str, value: object, supported: Collection[object]) -> None:
        require(f"{self.quant_method} {what}", value, supported)

    def _require_name(self, what: str, value: object, supported: Collection[str]) -> str:
        """Return a setting in lower case. In a library's own config it may be a `str` enum."""
        name = value.lower() if isinstance(value, str) else value
        self._require(what, name, supported)
        return str(name)

    def _require_object(self, what: str, value: object) -> Mapping[str, Any]:
        """Return a nested setting, which may be absent."""
        if not isinstance(value, Mapping | None):
            raise ValueError(f"{self.quant_method} {what} is {value!r}, expected an object")
        return value or {}

    def _require_group_size(self, what: str, size: object) -> int | None:
        """Return a group size, or None for the -1 that means a scale per channel."""
        if type(size) is not int or not (size > 0 or size == -1):
            raise ValueError(
                f"{self.quant_method} {what} {size!r} is not supported; use a positive size or -1"
            )
        return None if size == -1 else size

    def _require_block(self, what: str, block: object) -> tuple[int, int]:
        """Return the rows and columns that share an FP8 scale."""
        match block:
            case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % 32 == 0:
                return rows, columns
        raise ValueError(
            f"{self.quant_method} {what} {block!r} is not supported; "
            "use two sizes, the second a multiple of 32"
        )


def _sharded(weight: QuantizedWeight, k: Span) -> QuantizedWeight:
    if weight.shape[-1] == k.length:
        return weight
    return weight.shard(-1, k.start // k.length, k.size // k.length)
