"""Integer arithmetic for tiles and grids. Triton's own is slower to call, and may be missing."""


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def count_groups(features: int, group_size: int | None) -> int:
    return ceil_div(features, group_size) if group_size else 1


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
