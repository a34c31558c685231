"""The expert layer of a vLLM model, through `route` and `fused_moe`."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, RoutingMethodType
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from fusedops.checkpoints.sharding import Shard, Span, whole
from fusedops.gemm.ops import QuantizedWeight
from fusedops.integrations.vllm._folder import QuantizedFolder
from fusedops.integrations.vllm._refusals import check_all_to_all
from fusedops.moe.ops import fused_moe, route

_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "swigluoai": "gpt_oss"}
_SOFTMAX_ROUTING = (
    RoutingMethodType.Default,
    RoutingMethodType.Renormalize,
    RoutingMethodType.RenormalizeNaive,
)


class _Experts(FusedMoEMethodBase):
    """We route as well, where `route` covers the model's way. Otherwise vLLM's router does."""

    def __init__(self, moe: FusedMoEConfig) -> None:
        super().__init__(moe)
        if moe.activation.value not in _ACTIVATIONS:
            raise ValueError(f"fusedops' experts don't have the activation {moe.activation.value}")
        if moe.is_lora_enabled:
            raise ValueError("fusedops' experts can't be used with --enable-lora")
        check_all_to_all(moe.moe_parallel_config)
        self._activation = _ACTIVATIONS[moe.activation.value]
        self._is_interleaved = self._activation == "gpt_oss"
        self._routes = False

    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        for option in ("swiglu_limit", "swiglu_alpha", "swiglu_beta"):
            if getattr(layer, option) is not None:
                raise ValueError(f"fusedops' experts don't support {option}")
        if layer.apply_router_weight_on_input:
            raise ValueError("fusedops' experts weight their outputs, and this model its inputs")
        self._routes = _can_route(layer)

    @abstractmethod
    def _weights(self, layer: RoutedExperts) -> tuple[Tensor | QuantizedWeight, ...]:
        """This rank's gate and up projections, and its down projections."""

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    @property
    def is_monolithic(self) -> bool:
        return self._routes

    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        weights, ids = route(
            router_logits, layer.top_k, scoring=layer.scoring_func, renormalize=layer.renormalize,
            bias=layer.e_score_correction_bias, num_groups=layer.num_expert_group or 1,
            top_groups=layer.topk_group or 1, scale=layer.routed_scaling_factor,
        )  # fmt: skip
        return self.apply(layer, x, weights, ids)

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        if layer.expert_map is not None:
            # -1 skips an assignment. The map has it for others' experts, the router for padding.
            topk_ids = layer.expert_map[topk_ids].masked_fill_(topk_ids < 0, -1)
        gate_up, down = self._weights(layer)
        return fused_moe(
            x, gate_up, down, topk_weights, topk_ids, activation=self._activation,
            gate_up_bias=getattr(layer, "w13_bias", None), interleaved=self._is_interleaved,
            down_bias=getattr(layer, "w2_bias", None), act_bits=None,
        )  # fmt: skip


def _can_route(layer: RoutedExperts) -> bool:
    if layer.custom_routing_function is not None or layer.hash_indices_table is not None:
        return False
    if layer.moe_config.routing_method == RoutingMethodType.DeepSeekV3:
        return layer.use_grouped_topk and layer.e_score_correction_bias is not None
    is_plain = not layer.use_grouped_topk and layer.e_score_correction_bias is None
    is_softmax = layer.moe_config.routing_method in _SOFTMAX_ROUTING
    return is_plain and is_softmax and layer.routed_scaling_factor == 1


class FloatExperts(_Experts):
    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        super().create_weights(layer, **sizes)
        # vLLM's layout for float experts is ours too.
        UnquantizedFusedMoEMethod.create_weights(self, layer, **sizes)
        for values in self._first_values(layer).values():
            values.fill_(torch.nan)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """vLLM takes a layer for loaded once any expert is, and leaves the rest uninitialised."""
        for projection, values in self._first_values(layer).items():
            for expert in values.isnan().nonzero().flatten().tolist():
                if layer.expert_map is not None:
                    expert = layer.expert_map.tolist().index(expert)
                raise ValueError(
                    f"the {projection} projection of {layer.layer_name}.{expert} is missing from "
                    "the checkpoint, or holds a NaN"
                )

    def _first_values(self, layer: RoutedExperts) -> dict[str, Tensor]:
        """A view of one value in each projection of each expert."""
        gate_up, down = (weight.data[:, :, 0] for weight in self._weights(layer))
        return {"gate": gate_up[:, 0], "up": gate_up[:, gate_up.shape[1] // 2], "down": down[:, 0]}

    def _weights(self, layer: RoutedExperts) -> tuple[Tensor, Tensor]:
        return layer.w13_weight, layer.w2_weight


class QuantizedExperts(_Experts):
    def __init__(self, moe: FusedMoEConfig, folder: QuantizedFolder, module: str) -> None:
        super().__init__(moe)
        self._folder, self._module = folder, module

    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        super().create_weights(layer, **sizes)
        self._device, ranks = torch.empty(0).device, self.moe.moe_parallel_config
        self._own = Shard(ranks.ep_rank, ranks.ep_size).part(self.moe.num_experts)
        if layer.expert_map is not None:
            held = (layer.expert_map[: self._own.size] >= 0).nonzero().flatten().tolist()
            if (
                self._own.size % ranks.ep_size
                or held != [*range(self._own.size)][self._own.as_slice()]
            ):
                raise ValueError("each rank must hold an equal run of a quantized folder's experts")

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        ranks = self.moe.moe_parallel_config
        shard, hidden = Shard(ranks.tp_rank, ranks.tp_size), whole(self.moe.hidden_dim)
        inner = shard.part(self.moe.intermediate_size)
        n = [shard.part(inner.size, 2)] if self._is_interleaved else [inner, inner]
        self._gate_up, layer.w13_bias = self._read("gate_up_proj", n, hidden)
        self._down, layer.w2_bias = self._read("down_proj", [hidden], inner)

    def _read(self, name: str, n: list[Span], k: Span) -> tuple[QuantizedWeight, Tensor | None]:
        module, count = f"{self._module}.{name}", self._own.size
        weight, bias = self._folder.experts(module, count, n, k), None
        if self._own.length < count:
            weight = weight.shard(0, self._own.start // self._own.length, count // self._own.length)
        if not self.moe.has_bias:
            self._folder.check_no_bias(module)
        elif k.start == 0:  # of the ranks that sum their outputs, one adds it
            bias = self._folder.bias(module, n, count)[self._own.as_slice()]
            bias = bias.to(self._device, self.moe.in_dtype)
        return weight.to(self._device), bias

    def _weights(self, layer: RoutedExperts) -> tuple[QuantizedWeight, QuantizedWeight]:
        return self._gate_up, self._down
