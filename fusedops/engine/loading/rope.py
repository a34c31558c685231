"""Turns a transformers config's RoPE parameters into a `RopeSpec`."""

import copy

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fusedops.checkpoints.errors import blame, require
from fusedops.engine.model.rope import RopeSpec

# Dynamic RoPE changes its frequencies as a sequence grows, which cached keys can't follow.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")


def head_dim_of(hf: PreTrainedConfig) -> int:
    return getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads


def rope_spec(
    hf: PreTrainedConfig, layer_type: str | None = None, allows_partial: bool = False
) -> RopeSpec:
    """Compute the frequencies as transformers does.

    Args:
        layer_type: for a family that has RoPE parameters for each type of layer.
        allows_partial: whether the family's model code reads `partial_rotary_factor`.
    """
    parameters = hf.rope_parameters[layer_type] if layer_type else hf.rope_parameters
    rope_type, head_dim = parameters.get("rope_type"), head_dim_of(hf)
    require("RoPE type", rope_type, ROPE_TYPES)
    with blame("the RoPE parameters are unusable"):
        if rope_type == "default":
            share = parameters.get("partial_rotary_factor", 1.0) if allows_partial else 1.0
            rotary_dim = int(head_dim * share)
            exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
            inv_freq, attention_factor = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            hf = copy.copy(hf)
            hf.head_dim = head_dim  # transformers' functions take None at face value
            inv_freq, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](hf, layer_type=layer_type)
        if not 0 < 2 * len(inv_freq) <= head_dim or not inv_freq.isfinite().all():
            raise ValueError(f"{parameters} gives no finite rotation of a head of {head_dim}")
        max_positions = _max_positions(hf.max_position_embeddings, parameters)
    if 2 * len(inv_freq) < head_dim and not allows_partial:
        raise ValueError(f"partial_rotary_factor is not supported for {hf.model_type}")
    return RopeSpec(tuple(inv_freq.tolist()), float(attention_factor), max_positions)


def _max_positions(max_position_embeddings: int, parameters: dict) -> int:
    rope_type, factor = parameters["rope_type"], parameters.get("factor")
    if rope_type == "longrope":
        # A longer sequence switches all its positions to other frequencies, cached ones included.
        return min(max_position_embeddings, parameters["original_max_position_embeddings"])
    # These recipes often leave max_position_embeddings at the length before scaling.
    if rope_type == "yarn" and factor:
        extended = parameters["original_max_position_embeddings"] * factor
        return max(max_position_embeddings, int(extended))
    if rope_type == "linear":
        return max(max_position_embeddings, int(max_position_embeddings * parameters["factor"]))
    return max_position_embeddings
