"""Reads 4-bit weights from a checkpoint: our own, and compressed-tensors'."""

import torch
from torch import Tensor

from fusedops.engine.config import OWN_METHOD, ModelConfig, Quantization
from fusedops.engine.loading.checkpoint import Checkpoint
from fusedops.engine.loading.source import blame
from fusedops.engine.sharding import Span, mlp_widths
from fusedops.gemm.ops import STATE_KEYS, Parts, from_state, nibbles_to_codes, read_layout
from fusedops.runtime.sizes import ceil_div


def read_own(
    checkpoint: Checkpoint, name: str, rows: list[Span], features: Span, *experts: int
) -> Parts:
    """`rows` has a span of each projection that the stored weight joins."""
    shape = (*experts, sum(span.size for span in rows), features.size)
    state = {
        key: checkpoint.raw(f"{name}.{key}") for key in STATE_KEYS if f"{name}.{key}" in checkpoint
    }
    is_cut = any(span.length < span.size for span in (*rows, features))
    if is_cut:
        state = _cut_state(checkpoint, name, shape, rows, features)
    place = checkpoint.path_of(f"{name}.codes")
    try:
        parts = from_state(state, f"{name}.")
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    if not is_cut and parts.codes.shape != shape:
        raise ValueError(
            f"{place}: tensor {name}.codes holds a weight of shape {list(parts.codes.shape)}, "
            f"and config.json implies {list(shape)}"
        )
    return parts


def _layout(checkpoint: Checkpoint, name: str) -> tuple[int, int, int]:
    layout = checkpoint.raw(f"{name}.layout")
    with blame(str(checkpoint.path_of(f"{name}.layout"))):
        return read_layout({"layout": layout}, f"{name}.")


def _cut_state(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], rows: list[Span], features: Span
) -> dict[str, Tensor]:
    """Cut before any value is read."""
    _, group_size, _ = _layout(checkpoint, name)

    def read(key: str, unit: int, *types: str) -> Tensor:
        tensor = checkpoint.read(
            f"{name}.{key}", *shape[:-1], ceil_div(shape[-1], unit), types=types
        )
        return torch.cat(cut_rows(tensor[..., _in_units(features, unit)], rows), dim=-2)

    layout = checkpoint.raw(f"{name}.layout").clone()
    layout[1] = features.length
    row_scales = checkpoint.read(f"{name}.row_scales", *shape[:-1], types=("F32",))
    return {
        "layout": layout,
        "codes": read("codes", 2, "U8"),
        "group_scales": read("group_scales", group_size or features.size, "U8", "F32"),
        "row_scales": torch.cat(cut_rows(row_scales[..., None], rows), dim=-2)[..., 0],
        "smoothing": checkpoint.read(f"{name}.smoothing", features.size)[features.slice],
    }


def _in_units(span: Span, unit: int) -> slice:
    return slice(span.start // unit, ceil_div(span.start + span.length, unit))


def cut_rows(tensor: Tensor, rows: list[Span]) -> list[Tensor]:
    """From projections stacked along the second dimension from the end, each one's span."""
    parts = tensor.split([span.size for span in rows], dim=-2)
    return [part[..., span.slice, :] for part, span in zip(parts, rows, strict=True)]


def grouped_inputs(checkpoint: Checkpoint, config: ModelConfig) -> set[tuple[int, int]]:
    """The features of the inputs that ranks share out, and how many must stay together."""
    if config.quantization is None:
        return set()
    if config.quantization.method == OWN_METHOD:
        names = (
            name for name in checkpoint if name.endswith(("o_proj.layout", "down_proj.layout"))
        )
        layouts = (_layout(checkpoint, name.removesuffix(".layout")) for name in names)
        return {(features, max(*blocks, 2)) for features, *blocks in layouts}
    group = min(max(config.quantization.group_sizes, default=8), 128)
    return {(size, group) for size in (config.num_heads * config.head_dim, *mlp_widths(config))}


def is_compressed(checkpoint: Checkpoint, name: str) -> bool:
    return f"{name}.weight_scale" in checkpoint or f"{name}.weight_packed" in checkpoint


def read_compressed(
    checkpoint: Checkpoint, name: str, rows: Span, inputs: Span, scheme: Quantization
) -> Parts:
    """Such weights are neither rotated nor smoothed, and their group scales are floats."""
    scale_name, features = f"{name}.weight_scale", inputs.size
    place = checkpoint.path_of(scale_name)
    if f"{name}.weight" in checkpoint:
        codes = checkpoint.read(f"{name}.weight", rows.size, features, types=("I8",))
        codes = codes[rows.slice, inputs.slice]
        if codes.min() < -8 or codes.max() > 7:
            raise ValueError(f"{place}: tensor {name}.weight has values beyond 4 bits")
    else:
        words = checkpoint.read(
            f"{name}.weight_packed", rows.size, ceil_div(features, 8), types=("I32",)
        )
        pairs = words.view(torch.uint8)[rows.slice, _in_units(inputs, 2)]
        codes = nibbles_to_codes(pairs, inputs.length)
    if f"{name}.weight_g_idx" in checkpoint:
        raise ValueError(
            f"{place}: tensor {name}.weight_g_idx reorders groups, which is not supported"
        )

    columns = checkpoint.raw(scale_name).shape[-1:].numel()
    sizes = [size for size in sorted(scheme.group_sizes) if ceil_div(features, size) == columns]
    if not sizes and columns != 1:
        raise ValueError(
            f"{place}: tensor {scale_name} has {columns} groups for {features} features, "
            f"and config.json has group sizes {sorted(scheme.group_sizes)}"
        )
    scales = checkpoint.read(scale_name, rows.size, columns)[rows.slice].float()
    if not scales.isfinite().all():
        raise ValueError(f"{place}: tensor {scale_name} holds an infinity or a NaN")
    if not sizes:
        return Parts(
            codes, torch.ones(rows.length, 1, dtype=torch.uint8), scales[:, 0], None, None, 1
        )
    size = min(sizes[0], 128)
    scales = scales.repeat_interleave(sizes[0] // size, 1)[:, _in_units(inputs, size)]
    return Parts(codes, scales, torch.ones(rows.length), None, size, 1)


def join_rows(parts: list[Parts]) -> Parts | None:
    """compressed-tensors weights end to end; None if their groups differ."""
    if len({each.group_size for each in parts}) > 1:
        return None
    codes, group_scales, row_scales = map(torch.cat, zip(*(p[:3] for p in parts), strict=True))
    return parts[0]._replace(codes=codes, group_scales=group_scales, row_scales=row_scales)
