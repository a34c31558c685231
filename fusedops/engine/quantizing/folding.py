"""Smoothing for formats that store none: each factor is folded into what makes the activation."""

from collections.abc import Mapping

from torch import Tensor

from fusedops.engine.model.attention import Attention
from fusedops.engine.model.layer import DecoderLayer
from fusedops.engine.model.linear import DenseLinear, Linear
from fusedops.engine.model.linear_attention import LinearAttention
from fusedops.engine.model.moe import Moe
from fusedops.gemm.ops import smoothing_scales


def fold_smoothing(layer: DecoderLayer, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Move outliers from a float layer's activations into its weights, in place.

    The layer computes what it did. `inputs` has samples for "qkv", "o", "mlp" and, in a dense MLP,
    "down". The result has the factors [K] by which those are now multiplied.
    """
    attention, mlp, (pre_attention, _, pre_mlp, _) = layer.self_attn, layer.mlp, layer.norms
    assert isinstance(attention, Attention | LinearAttention)
    qkv, o, gate_up, down = map(
        _dense, (attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj)
    )
    factors = {}
    for name, norm, linear in (("qkv", pre_attention, qkv), ("mlp", pre_mlp, gate_up)):
        if norm is not None:
            factors[name] = _scales(linear, inputs[name])
            norm.weight *= factors[name]
            linear.weight /= factors[name]

    if isinstance(attention, LinearAttention):
        attention.gates_proj.weight /= factors.get("qkv", 1)
        # All heads have one norm, which must share its factors.
        shared, factors["o"] = _shared(_scales(o, inputs["o"]), 1, attention.spec.value_dim)
        attention.norm_weight *= shared
    else:
        # The query heads that share a KV head must share its factors.
        sizes = attention.num_kv_heads, attention.spec.head_dim
        shared, factors["o"] = _shared(_scales(o, inputs["o"]), *sizes)
        _scale_last_rows(qkv, shared)
    o.weight /= factors["o"]

    if isinstance(mlp, Moe):
        mlp.router.gate.weight /= factors.get("mlp", 1)
        if mlp.shared:
            _dense(mlp.shared.gate_up_proj).weight /= factors.get("mlp", 1)
        if mlp.shared_gate:
            mlp.shared_gate.weight /= factors.get("mlp", 1)
    else:
        factors["down"] = _scales(down, inputs["down"])
        _scale_last_rows(gate_up, factors["down"])
        down.weight /= factors["down"]
    return factors


def _shared(scales: Tensor, num_groups: int, head_dim: int) -> tuple[Tensor, Tensor]:
    """Average the scales over each group's heads. Return them once, and again for every head."""
    by_head = scales.view(num_groups, -1, head_dim)
    means = by_head.log().mean(1, keepdim=True).exp()
    return means.flatten(), means.expand_as(by_head).flatten()


def _dense(linear: Linear) -> DenseLinear:
    assert isinstance(linear, DenseLinear)
    return linear


def _scales(linear: DenseLinear, inputs: Tensor) -> Tensor:
    if not (inputs.isfinite().all() and linear.weight.isfinite().all()):
        raise ValueError("a weight or an activation holds an infinity or a NaN")
    return smoothing_scales(linear.weight.flatten(0, -2).split(4096), inputs)


def _scale_last_rows(linear: DenseLinear, factors: Tensor) -> None:
    """Scale V in a fused QKV projection, or the up projection in a fused gate/up."""
    linear.weight[-len(factors) :] *= factors[:, None]
    if linear.bias is not None:
        linear.bias[-len(factors) :] *= factors
