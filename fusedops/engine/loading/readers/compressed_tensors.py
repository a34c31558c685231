# mypy: disable-error-code="valid-type"
"""Reads symmetric int4 checkpoints in the compressed-tensors format."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.engine.loading.checkpoint import Checkpoint
from fusedops.engine.loading.errors import require
from fusedops.engine.loading.readers.base import SchemeReader
from fusedops.engine.model.weights import Modules
from fusedops.engine.parallel.sharding import Span, take_spans, total_size
from fusedops.gemm.ops import Parts, QuantizedWeight, nibbles_to_codes, pack_int4
from fusedops.runtime.sizes import ceil_div

_MAX_GROUP_SIZE = 128  # the kernels'; a larger group repeats its scale
_WEIGHT_SETTINGS: dict[str, list[object]] = {
    "type": ["int"],
    "num_bits": [4],
    "symmetric": [True],
    "strategy": ["group", "channel"],
    "actorder": [None, False, "weight", "static"],
}


class CompressedTensorsReader(SchemeReader):
    """Int4 weights with float scales per channel or per group, neither rotated nor smoothed."""

    quant_method = "compressed-tensors"

    def __init__(self, quantization_config: Mapping[str, Any]) -> None:
        method, config = self.quant_method, quantization_config
        for extra in ("kv_cache_scheme", "transform_config"):
            require(f"{method} {extra}", config.get(extra) or None, [None])
        sparsity = (config.get("sparsity_config") or {}).get("format")
        require(f"{method} sparsity", sparsity, (None, "dense"))
        self._group_sizes, act_bits = set[int](), set[int]()
        for group in (config.get("config_groups") or {"": {}}).values():
            weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
            for field, supported in _WEIGHT_SETTINGS.items():
                require(f"{method} weights with {field}", weights.get(field), supported)
            require(f"{method} activations with type", inputs.get("type", "int"), ["int"])
            require(f"{method} activations with num_bits", inputs.get("num_bits", 8), (4, 8))
            layout = group.get("format") or config.get("format")
            require(f"{method} format", layout, ("pack-quantized", "int-quantized"))
            if weights["strategy"] == "group":
                size: Any = weights.get("group_size")
                if not isinstance(size, int) or size < 1 or size % _MAX_GROUP_SIZE:
                    require(f"{method} weights with group_size", size, (32, 64, 128))
                self._group_sizes.add(size)
            act_bits.add(inputs.get("num_bits", 8))
        self.act_bits = max(act_bits)

    def is_quantized(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.weight_scale" in checkpoint or f"{module}.weight_packed" in checkpoint

    def read(
        self, checkpoint: Checkpoint, modules: Modules, k: Span, num_experts: int | None = None
    ) -> QuantizedWeight | None:
        parts = [self._read_module(checkpoint, module, n, k) for module, n in modules.items()]
        if len({part.group_size for part in parts}) > 1:
            return None

        def concatenate(tensors: list[Tensor]) -> Tensor:
            joined = torch.cat(tensors)
            return joined if num_experts is None else joined.unflatten(0, (num_experts, -1))

        return pack_int4(
            parts[0]._replace(
                codes=concatenate([part.codes for part in parts]),
                group_scales=concatenate([part.group_scales for part in parts]),
                row_scales=concatenate([part.row_scales for part in parts]),
            )
        )

    def k_groups(self, checkpoint: Checkpoint, sizes: Collection[int]) -> set[tuple[int, int]]:
        # Per channel, the unit is the eight codes of an int32.
        return {(k, min(max(self._group_sizes, default=8), _MAX_GROUP_SIZE)) for k in sizes}

    def _read_module(
        self, checkpoint: Checkpoint, module: str, n: Sequence[Span], k: Span
    ) -> Parts:
        name = f"{module}.weight_scale"
        path, codes = checkpoint.path_of(name), _read_codes(checkpoint, module, n, k)
        if f"{module}.weight_g_idx" in checkpoint:
            raise ValueError(
                f"{path}: tensor {module}.weight_g_idx reorders groups, which is not supported"
            )
        columns = checkpoint.read_unchecked(name).shape[-1:].numel()
        sizes = [size for size in sorted(self._group_sizes) if ceil_div(k.size, size) == columns]
        if not sizes and columns != 1:
            raise ValueError(
                f"{path}: tensor {name} has {columns} groups for K={k.size}, "
                f"and config.json has group sizes {sorted(self._group_sizes)}"
            )
        scales = torch.cat(take_spans(checkpoint.read(name, total_size(n), columns), n, 0)).float()
        if not scales.isfinite().all():
            raise ValueError(f"{path}: tensor {name} holds an infinity or a NaN")
        if sizes:
            group_size: int | None = (size := min(sizes[0], _MAX_GROUP_SIZE))
            group_scales = scales.repeat_interleave(sizes[0] // size, 1)[:, k.as_slice(size)]
            row_scales = torch.ones(len(codes))
        else:
            group_size, row_scales = None, scales[:, 0]
            group_scales = torch.ones(len(codes), 1, dtype=torch.uint8)
        return Parts(
            codes, group_scales, row_scales, smoothing=None, group_size=group_size, rotation=1
        )


def _read_codes(checkpoint: Checkpoint, module: str, n: Sequence[Span], k: Span) -> Tensor:
    """Return this rank's codes as int8 [N, K], from either of the two storage formats."""
    name, rows = f"{module}.weight", total_size(n)
    if name not in checkpoint:
        words = checkpoint.read(f"{name}_packed", rows, ceil_div(k.size, 8), types=("I32",))
        pairs = torch.cat(take_spans(words.view(torch.uint8)[:, k.as_slice(2)], n, 0))
        return nibbles_to_codes(pairs, k.length)
    stored = checkpoint.read(name, rows, k.size, types=("I8",))
    codes = torch.cat(take_spans(stored[:, k.as_slice()], n, 0))
    if codes.min() < -8 or codes.max() > 7:
        raise ValueError(f"{checkpoint.path_of(name)}: tensor {name} has values beyond 4 bits")
    return codes
