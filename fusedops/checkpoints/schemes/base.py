# mypy: disable-error-code="valid-type,attr-defined"
"""The interface of a reader of quantized checkpoints."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch

from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.errors import require
from fusedops.checkpoints.schemes.layer import StoredLayer
from fusedops.checkpoints.sharding import Modules, Span, whole
from fusedops.gemm.ops import (
    QuantizedWeight,
    can_concatenate,
    concatenate_weights,
    has_tensor_cores,
    stack_weights,
    supported_act_bits,
)

_MAX_GROUP = 2**16
MIN_HEAD_ACT_BITS = 8  # no later layer averages an LM head's error out


class SchemeReader(ABC):
    """Reads one scheme's weights, already sliced for this rank and still on the CPU."""

    quant_method: ClassVar[str]  # as config.json names the scheme
    # A module with one of these tensors is quantized, so an ignore list needs no reading.
    marker_keys: ClassVar[tuple[str, ...]]
    # What most of the weights are, as `quantize_weight` names it, and what they were made for.
    weight_format: str
    act_bits: int = 16
    has_cache_scales: bool = False  # whether each layer must have scales for an fp8 KV cache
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

    def layer(self, checkpoint: Checkpoint, module: str) -> StoredLayer:
        return StoredLayer(checkpoint, f"{module.removesuffix('.weight')}.")

    def is_quantized(self, checkpoint: Checkpoint, module: str) -> bool:
        """Whether this module's weight is quantized, rather than left in floats."""
        return any(key in self.layer(checkpoint, module) for key in self.marker_keys)

    def read_alone(self, layer: StoredLayer) -> QuantizedWeight:
        """Read a whole weight whose shape no model has given."""
        *experts, n, k = self.shape_of(layer)
        if experts:
            return self.decode_stacked(layer, experts[0], [whole(n)], whole(k))
        return self.decode(layer, [whole(n)], whole(k))

    def read(self, checkpoint: Checkpoint, modules: Modules, k: Span) -> QuantizedWeight | None:
        """Concatenate quantized modules along N, or return None if they can't share one GEMM."""
        parts = [self.decode(self.layer(checkpoint, name), n, k) for name, n in modules.items()]
        if len(parts) == 1:
            return _sharded(parts[0], k)
        return _sharded(concatenate_weights(parts), k) if can_concatenate(parts) else None

    def read_one(
        self, checkpoint: Checkpoint, module: str, n: Sequence[Span], k: Span
    ) -> QuantizedWeight:
        return _sharded(self.decode(self.layer(checkpoint, module), n, k), k)

    def read_experts(
        self, checkpoint: Checkpoint, modules: Modules, k: Span, num_experts: int
    ) -> QuantizedWeight | None:
        """Read each expert's modules in turn as [E, N, K], or return None if all are floats."""
        parts = {
            name: self.decode(self.layer(checkpoint, name), n, k)
            for name, n in modules.items()
            if self.is_quantized(checkpoint, name)
        }
        if not parts:
            return None
        if len(parts) == len(modules):
            weights, count = list(parts.values()), len(parts) // num_experts
            with contextlib.suppress(ValueError):
                starts = range(0, len(weights), count)
                stacked = stack_weights([concatenate_weights(weights[i:][:count]) for i in starts])
                return _sharded(stacked, k)
        for name in modules:
            if name not in parts and f"{name}.weight" not in checkpoint:
                checkpoint.fail(f"{name}.{self.marker_keys[0]}", "is missing from the checkpoint")
        odd = _odd_one({name: parts.get(name) for name in modules})
        raise checkpoint.error(
            odd,
            f"{odd} and the layer's other experts are quantized differently, which is not "
            "supported: they need one format and one group size",
        )

    def read_stacked(
        self, checkpoint: Checkpoint, module: str, num_experts: int, n: Sequence[Span], k: Span
    ) -> QuantizedWeight:
        """Read one quantized module that holds all experts, as [E, N, K]."""
        return _sharded(self.decode_stacked(self.layer(checkpoint, module), num_experts, n, k), k)

    def k_groups(self, checkpoint: Checkpoint, sizes: Collection[int]) -> set[tuple[int, int]]:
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

    def choose_head_act_bits(
        self, weight: QuantizedWeight, device: torch.device, requested: int | None
    ) -> int:
        """As `choose_act_bits`, for an LM head."""
        least = max(requested or self.choose_act_bits(weight, device, None), MIN_HEAD_ACT_BITS)
        return min(bits for bits in supported_act_bits(weight) if bits >= least)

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
        if type(size) is not int or not (0 < size <= _MAX_GROUP or size == -1):
            raise ValueError(
                f"{self.quant_method} {what} {size!r} is not supported; "
                f"use 1 to {_MAX_GROUP}, or -1"
            )
        return None if size == -1 else size

    def _require_block(self, what: str, block: object) -> tuple[int, int]:
        """Return the rows and columns that share an FP8 scale."""
        match block:
            case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % 32 == 0:
                if max(rows, columns) <= _MAX_GROUP:
                    return rows, columns
        raise ValueError(
            f"{self.quant_method} {what} {block!r} is not supported; "
            f"use two sizes up to {_MAX_GROUP}, the second a multiple of 32"
        )


def _odd_one(parts: Mapping[str, QuantizedWeight | None]) -> str:
    """Name a module of the rarest kind. None stands for a float weight."""
    kinds: list[list[str]] = []
    for name, part in parts.items():
        if kind := next((each for each in kinds if _are_alike(parts[each[0]], part)), None):
            kind.append(name)
        else:
            kinds.append([name])
    return min(reversed(kinds), key=len)[0]


def _are_alike(first: QuantizedWeight | None, second: QuantizedWeight | None) -> bool:
    if first is None or second is None:
        return first is second
    try:
        stack_weights([first, second])
    except ValueError:
        return False
    return True


def _sharded(weight: QuantizedWeight, k: Span) -> QuantizedWeight:
    if weight.shape[-1] == k.length:
        return weight
    return weight.shard(-1, k.start // k.length, k.size // k.length)
