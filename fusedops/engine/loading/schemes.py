"""From a config's `quantization_config` to a `Quantization`, refusing other schemes by name."""

from pathlib import Path
from typing import Any

from fusedops.engine.config import COMPRESSED_TENSORS, FOLDER_VERSION, OWN_METHOD, Quantization


def read_quantization(scheme: Any, path: Path) -> Quantization | None:
    if not scheme:
        return None

    def require(what: str, value: Any, *allowed: Any) -> None:
        if value not in allowed:
            expected = " or ".join(map(repr, allowed))
            raise ValueError(f"{path}: {what} {value!r} is not supported; expected {expected}")

    method: Any = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
    require("quantization method", method, OWN_METHOD, COMPRESSED_TENSORS)
    if method == OWN_METHOD:
        require("format_version", scheme.get("format_version"), FOLDER_VERSION)
        require("act_bits", scheme.get("act_bits"), 4, 8)
        return Quantization(method, scheme["act_bits"])

    for extra in ("kv_cache_scheme", "transform_config"):
        require(f"{method} {extra}", scheme.get(extra) or None, None)
    require(
        f"{method} sparsity", (scheme.get("sparsity_config") or {}).get("format"), None, "dense"
    )
    group_sizes, act_bits = set[int](), set[int]()
    for group in (scheme.get("config_groups") or {"": {}}).values():
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
        for field, *allowed in (
            ("type", "int"),
            ("num_bits", 4),
            ("symmetric", True),
            ("strategy", "group", "channel"),
            ("actorder", None, False, "weight", "static"),
        ):
            require(f"{method} weights with {field}", weights.get(field), *allowed)
        require(f"{method} activations with type", inputs.get("type", "int"), "int")
        require(f"{method} activations with num_bits", inputs.get("num_bits", 8), 4, 8)
        layout = group.get("format") or scheme.get("format")
        require(f"{method} format", layout, "pack-quantized", "int-quantized")
        if weights["strategy"] == "group":
            size: Any = weights.get("group_size")
            if not isinstance(size, int) or size < 1 or size % 128:
                require(f"{method} weights with group_size", size, 32, 64, 128)
            group_sizes.add(size)
        act_bits.add(inputs.get("num_bits", 8))
    return Quantization(method, max(act_bits), frozenset(group_sizes))
