"""The quantization recipes: which scales and group size each projection gets."""

from typing import Any, NamedTuple


class Recipe(NamedTuple):
    """Options for `quantize_weight`."""

    usual: dict[str, Any]
    sensitive: dict[str, Any]  # for v_proj and down_proj

    @property
    def format(self) -> str:
        return self.usual.get("format", "int4")

    @property
    def act_bits(self) -> tuple[int, ...]:
        """The widths of the activations that its weights can be made for."""
        return (4, 16) if self.format == "nvfp4" else (4, 8, 16)


RECIPES = {
    "integer": Recipe({}, {}),
    # APEX4's two, for cards on either side of the ratio of tensor-core to CUDA-core throughput.
    "apex4-uniform": Recipe(*[{"scales": "float", "group_size": 128}] * 2),
    "apex4-mixed": Recipe({"group_size": None}, {"scales": "float", "group_size": 32}),
    "nvfp4": Recipe(*[{"format": "nvfp4"}] * 2),
}
