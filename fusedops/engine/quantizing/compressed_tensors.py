"""Lays out an NVFP4 model as compressed-tensors does, under the float model's own names."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints.names import SEPARATE_EXPERTS
from fusedops.checkpoints.sharding import Shard
from fusedops.engine.model.attention import AttentionSpec
from fusedops.engine.model.config import ModelConfig
from fusedops.engine.model.layer import DecoderLayer
from fusedops.engine.model.linear import DenseLinear, QuantizedLinear
from fusedops.engine.model.linear_attention import LinearAttentionSpec
from fusedops.engine.model.moe import MoeSpec
from fusedops.gemm.ops import nvfp4_parts, pack_nibbles

_GROUP_SIZE = 16
_FORMAT = "nvfp4-pack-quantized"
# The families whose checkpoints have a module for each expert, and the block that holds them.
_MOE_BLOCKS = {"mixtral": "block_sparse_moe"} | dict.fromkeys(
    ("qwen3_moe", "glm4_moe", "qwen3_next", "qwen3_5_moe_text"), "mlp"
)
_FUSED_FAMILIES = ("phi3",)


class Nvfp4Layout:
    """The tensors and the `quantization_config` of one model."""

    def __init__(self, config: ModelConfig, model_type: str, act_bits: int) -> None:
        self._has_experts = any(isinstance(block, MoeSpec) for block in config.blocks)
        if self._has_experts and model_type not in _MOE_BLOCKS:
            raise ValueError(
                f"{model_type} stacks its experts, which recipe nvfp4 can't store: use another"
            )
        for k in (config.hidden_size, *(block.row_parallel_k for block in config.blocks)):
            if k % _GROUP_SIZE:
                raise ValueError(
                    f"recipe nvfp4 needs every K to be a multiple of 16, and one is {k}"
                )
        self._model_type, self._act_bits = model_type, act_bits
        self._ignored = ["lm_head", *[r"re:.*\.gate$"] * self._has_experts]
        if any(isinstance(block, LinearAttentionSpec) for block in config.blocks):
            self._ignored += [r"re:.*\.in_proj_(a|b|ba)$", r"re:.*\.shared_expert_gate$"]
        # Other programs have these towers under other parents.
        self._ignored += [rf"re:.*{name.split('.')[-1]}\..*" for name in config.vision_modules]

    def quantization_config(self) -> dict[str, Any]:
        fp4 = {"type": "float", "num_bits": 4, "symmetric": True}
        fp4 |= {"strategy": "tensor_group", "group_size": _GROUP_SIZE}
        scheme = {
            "targets": ["Linear"],
            "format": _FORMAT,
            "weights": fp4 | {"dynamic": False},
            "input_activations": fp4 | {"dynamic": "local"} if self._act_bits == 4 else None,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": _FORMAT,
            "quantization_status": "compressed",
            "config_groups": {"group_0": scheme},
            "ignore": self._ignored,
        }

    def layer_tensors(self, layer: DecoderLayer) -> dict[str, Tensor]:
        tensors, block = {}, _MOE_BLOCKS.get(self._model_type, "mlp")
        for name, value in layer.named_weights().items():
            name = name.replace(".mlp.", f".{block}.")
            if isinstance(value, Tensor):
                tensors[name] = value
            elif isinstance(value, DenseLinear):
                tensors |= {f"{name}.{key}": each for key, each in value.state_dict().items()}
            else:
                assert isinstance(value, QuantizedLinear)
                tensors |= self._linear_tensors(value, self._modules(layer, name, block))
        return tensors

    def _modules(self, layer: DecoderLayer, name: str, block: str) -> Iterator[tuple[str, Any]]:
        """Yield the modules that one of the engine's weights fuses, each with its rows' index."""
        parent, _, own = name.rpartition(".")
        spec, attention = layer.mlp.spec, layer.self_attn.spec
        if isinstance(spec, MoeSpec) and spec.shared and parent.endswith(spec.shared.name):
            spec = spec.shared
        gate, up = slice(spec.intermediate_size), slice(spec.intermediate_size, None)
        parts = {own: slice(None)}
        if isinstance(spec, MoeSpec) and parent.endswith(".experts"):
            gate_name, up_name, down_name = SEPARATE_EXPERTS[block]
            parts = (
                {down_name: parts[own]} if own == "down_proj" else {gate_name: gate, up_name: up}
            )
            for expert in range(spec.num_experts):
                yield from ((f"{parent}.{expert}.{n}", (expert, rows)) for n, rows in parts.items())
            return
        if own == "qkv_proj" and self._model_type not in _FUSED_FAMILIES:
            assert isinstance(attention, AttentionSpec)
            q, v = attention.q_rows(Shard()).length, -attention.num_kv_heads * attention.head_dim
            parts = {"q_proj": slice(q), "k_proj": slice(q, v), "v_proj": slice(v, None)}
        elif own == "gate_up_proj" and self._model_type not in _FUSED_FAMILIES:
            parts = {"gate_proj": gate, "up_proj": up}
        yield from ((f"{parent}.{n}", rows) for n, rows in parts.items())

    def _linear_tensors(
        self, linear: QuantizedLinear, modules: Iterator[tuple[str, Any]]
    ) -> dict[str, Tensor]:
        # The parts of a fused weight keep one global scale between them, which vLLM needs.
        codes, scales, global_scales, input_scale = nvfp4_parts(linear.weight)
        tensors: dict[str, Tensor] = {}
        for module, rows in modules:
            stored = {
                "weight_packed": pack_nibbles(codes[rows]),
                "weight_scale": scales[rows],
                "weight_global_scale": global_scales[rows][:1].reciprocal(),
            }
            if self._act_bits == 4:
                # Inputs that were all zero leave no scale.
                scale = torch.ones(1) if input_scale is None else input_scale
                stored["input_global_scale"] = scale.reciprocal()
            if linear.bias is not None:
                stored["bias"] = linear.bias[rows]
            tensors |= {f"{module}.{key}": tensor for key, tensor in stored.items()}
        return tensors
