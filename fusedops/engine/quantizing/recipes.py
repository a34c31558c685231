"""The quantization recipes: which scales and group size each projection gets."""

from typing import Any, NamedTuple


class Recipe(NamedTuple):
    """Options for `quantize_weight`."""

    usual: dict[str, Any]
    sensitive: dict[str, Any]  # for v_proj and down_proj


RECIPES = {
    "integer": Recipe({}, {}),
    # APEX4's two, for cards on either side of the ratio of tensor-core to CUDA-core throughput.
    "apex4-uniform": Recipe(*[{"scales": "float", "group_size": 128}] * 2),
    "apex4-mixed": Recipe({"group_size": None}, {"scales": "float", "group_size": 32}),
}
