"""The linear attention block of Qwen3.5 and Qwen3-Next: a convolution and the gated delta rule."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.checkpoints.sharding import Modules, Shard, Span, take_spans, total_size, whole
from fusedops.engine.model.assignments import Assignment, Assignments, linear_assignments
from fusedops.engine.model.batch import Batch, LayerCache, StateBatch
from fusedops.engine.model.linear import Activation, DenseLinear, Linear, QuantizedLinear
from fusedops.engine.model.norm import NormSpec
from fusedops.engine.model.weights import WeightLoader
from fusedops.engine.parallel.overlap import GemmShape
from fusedops.recurrent.conv_ops import MAX_WIDTH
from fusedops.recurrent.delta_ops import MAX_HEAD_DIM
from fusedops.recurrent.ops import (
    causal_conv1d,
    causal_conv1d_decode,
    gated_delta_rule,
    gated_delta_rule_decode,
    gated_rms_norm,
)
from fusedops.runtime.checks import check_range

MODULE = "linear_attn"  # within its layer
_CHUNK = 64  # the tokens for which prefill keeps one state


@dataclass(frozen=True)
class LinearAttentionSpec:
    """One layer's Gated DeltaNet, before sharding. Ranks divide its key heads."""

    hidden_size: int
    num_heads: int  # of queries and keys
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    interleaved: bool = False  # Qwen3-Next stores all the projections of one key head together
    rope: ClassVar[None] = None

    def __post_init__(self) -> None:
        if not 0 < self.num_heads <= self.num_value_heads or self.num_value_heads % self.num_heads:
            raise ValueError(
                f"linear_num_key_heads is {self.num_heads}, "
                f"which doesn't divide {self.num_value_heads} value heads"
            )
        check_range("linear_key_head_dim", self.key_dim, 1, MAX_HEAD_DIM)
        check_range("linear_value_head_dim", self.value_dim, 1, MAX_HEAD_DIM)
        check_range("linear_conv_kernel_dim", self.conv_width, 2, MAX_WIDTH)

    def tp_obstacle(self, world_size: int) -> str | None:
        """Name the size that `world_size` ranks can't divide, if there is one."""
        heads = self.num_heads
        return f"{heads} key heads of linear attention" if heads % world_size else None

    @property
    def row_parallel_k(self) -> int:
        """The K of the projection that ranks split along K."""
        return self.num_value_heads * self.value_dim

    def channels(self, shard: Shard) -> list[Span]:
        """This rank's spans of Q, K and V, which go through the convolution."""
        keys = shard.part(self.num_heads, self.key_dim)
        return [keys, keys, shard.part(self.num_value_heads, self.value_dim)]

    def input_modules(self, shard: Shard) -> Modules:
        """The projections to Q, K, V and the output's gate."""
        *_, values = channels = self.channels(shard)
        if not self.interleaved:
            return {"in_proj_qkv": channels, "in_proj_z": [values]}
        per_head = total_size([*channels, values]) // self.num_heads
        return {"in_proj_qkvz": [shard.part(self.num_heads, per_head)]}

    def gate_modules(self, shard: Shard) -> dict[str, Span]:
        """The projections to each head's beta and decay, which are small and stay floats."""
        if self.interleaved:
            return {"in_proj_ba": shard.part(self.num_value_heads, 2)}
        return dict.fromkeys(("in_proj_b", "in_proj_a"), shard.part(self.num_value_heads))

    def gemm_shapes(self, shard: Shard) -> list[GemmShape]:
        keys, _, values = (span.length for span in self.channels(shard))
        return [(2 * keys + 2 * values, self.hidden_size), (self.hidden_size, values)]

    def scratch_values(self, shard: Shard, num_tokens: int) -> int:
        """How many intermediate values the block holds at once, at most, besides whole states."""
        (width, _), (_, values) = self.gemm_shapes(shard)
        return num_tokens * (5 * width + 2 * values * self.key_dim // _CHUNK)

    def load(self, loader: WeightLoader, layer: str, norm: NormSpec) -> "LinearAttention":
        prefix, shard, hidden = f"{layer}.{MODULE}", loader.shard, whole(self.hidden_size)
        channels, heads = self.channels(shard), shard.part(self.num_value_heads)
        gates = [
            loader.float_weight(f"{prefix}.{name}", n, hidden)
            for name, n in self.gate_modules(shard).items()
        ]
        conv_shape = total_size(channels), 1, self.conv_width
        conv = loader.tensor(f"{prefix}.conv1d.weight", *map(whole, conv_shape))
        return LinearAttention(
            self,
            num_heads=shard.part(self.num_heads).length,
            qkv_proj=loader.linear(prefix, [self.input_modules(shard)], hidden, False),
            gates_proj=DenseLinear(torch.cat(gates)),
            o_proj=loader.linear(prefix, [{"out_proj": [hidden]}], channels[-1], False),
            conv_weight=torch.cat(take_spans(conv, channels, 0)),
            a_log=loader.tensor(f"{prefix}.A_log", heads, dtype=torch.float32),
            dt_bias=loader.tensor(f"{prefix}.dt_bias", heads, dtype=torch.float32),
            norm_weight=loader.tensor(
                f"{prefix}.norm.weight", whole(self.value_dim), dtype=torch.float32
            ),
            eps=norm.eps,
        )


@dataclass
class LinearAttention:
    """This rank's heads of a layer's linear attention. Across ranks its output is a partial sum."""

    spec: LinearAttentionSpec
    num_heads: int
    qkv_proj: Linear  # and the output's gate
    gates_proj: DenseLinear
    o_proj: Linear
    conv_weight: Tensor  # [channels, 1, width]
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float

    @property
    def input_linear(self) -> Linear:
        return self.gates_proj

    @property
    def cache_shapes(self) -> list[tuple[int, ...]]:
        """It keeps nothing for each token."""
        return []

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of one sequence's states: the convolution's, then the delta rule's."""
        spec = self.spec
        conv = spec.conv_width - 1, len(self.conv_weight)
        return [conv, (len(self.a_log), spec.key_dim, spec.value_dim)]

    @property
    def bytes_per_token(self) -> int:
        return self.qkv_proj.nbytes + self.gates_proj.nbytes + self.o_proj.nbytes

    def named_weights(self) -> dict[str, Linear | Tensor]:
        """The block's weights, under their names in a quantized folder."""
        assert isinstance(self.qkv_proj, QuantizedLinear)
        inputs, gates = self.spec.input_modules(Shard()), self.spec.gate_modules(Shard())
        parts = self.qkv_proj.split([total_size(n) for n in inputs.values()])
        weights: dict[str, Linear | Tensor] = dict(zip(inputs, parts, strict=True))
        weights["out_proj"] = self.o_proj
        for name, rows in zip(gates, self.gates_proj.weight.chunk(len(gates)), strict=True):
            weights[f"{name}.weight"] = rows
        weights |= {"conv1d.weight": self.conv_weight, "norm.weight": self.norm_weight}
        weights |= {"A_log": self.a_log, "dt_bias": self.dt_bias}
        return {f"{MODULE}.{name}": weight for name, weight in weights.items()}

    def assignments(self, layer: str, shard: Shard) -> Assignments:
        """Where each of the block's tensors in a state dict goes."""
        spec, prefix, hidden = self.spec, f"{layer}.{MODULE}", whole(self.spec.hidden_size)
        channels, heads = spec.channels(shard), [[shard.part(spec.num_value_heads)]]
        gates = {name: [n] for name, n in spec.gate_modules(shard).items()}
        where: Assignments = {}
        for linear, modules, k in (
            (self.qkv_proj, spec.input_modules(shard), hidden),
            (self.gates_proj, gates, hidden),
            (self.o_proj, {"out_proj": [hidden]}, channels[-1]),
        ):
            where |= linear_assignments(linear, prefix, [modules], k, False)
        conv_dims = [channels, [whole(1)], [whole(spec.conv_width)]]
        return where | {
            f"{prefix}.conv1d.weight": Assignment([self.conv_weight], conv_dims),
            f"{prefix}.A_log": Assignment([self.a_log], heads),
            f"{prefix}.dt_bias": Assignment([self.dt_bias], heads),
            f"{prefix}.norm.weight": Assignment([self.norm_weight], [[whole(spec.value_dim)]]),
        }

    def __call__(
        self, x: Activation, batch: Batch, cache: LayerCache, out: Tensor | None
    ) -> Tensor:
        qkv, z, b, a = self._project(x)
        inputs = qkv, -self.a_log.exp() * F.softplus(a + self.dt_bias), b.sigmoid()
        if batch.states is None:
            q, k, v = self._heads(
                causal_conv1d(qkv, self._conv, batch.cu_seqlens_q, activation="silu")
            )
            mixed = gated_delta_rule(q, k, v, *inputs[1:], batch.cu_seqlens_q, normalize_qk=True)
        else:
            mixed = self._advance(inputs, batch.states, cache)
        normed = gated_rms_norm(mixed, z.view(mixed.shape), self.norm_weight, self.eps)
        return self.o_proj(normed.flatten(1), out)

    @property
    def _conv(self) -> Tensor:
        return self.conv_weight.squeeze(1)

    def _project(self, x: Activation) -> tuple[Tensor, ...]:
        """Return the convolution's input, the output's gate, and the logits of beta and decay."""
        projected, gates = self.qkv_proj(x), self.gates_proj(x)
        if not self.spec.interleaved:
            return *projected.tensor_split([len(self.conv_weight)], 1), *gates.chunk(2, 1)
        keys, values = self.spec.key_dim, self.spec.row_parallel_k // self.spec.num_heads
        *qkv, z = projected.unflatten(1, (self.num_heads, -1)).split([keys] * 2 + [values] * 2, 2)
        b, a = gates.unflatten(1, (self.num_heads, 2, -1)).permute(2, 0, 1, 3).flatten(2)
        return torch.cat([each.flatten(1) for each in qkv], 1), z.flatten(1), b, a

    def _heads(self, qkv: Tensor) -> list[Tensor]:
        keys, values = self.spec.key_dim, self.spec.value_dim
        parts = qkv.tensor_split([self.num_heads * keys, 2 * self.num_heads * keys], 1)
        return [x.unflatten(1, (-1, d)) for x, d in zip(parts, (keys, keys, values), strict=True)]

    def _advance(self, inputs: tuple[Tensor, ...], batch: StateBatch, cache: LayerCache) -> Tensor:
        """Run the tokens from their sequences' states, and leave the new states in the cache."""
        conv_pool, pool = cache.tensors[0].mT, cache.tensors[1]
        outputs, count = [], len(batch.decode_slots)
        if count:
            (qkv, g, beta), slots = (x[:count] for x in inputs), batch.decode_slots
            q, k, v = self._heads(
                causal_conv1d_decode(qkv, self._conv, conv_pool, slots, activation="silu")
            )
            outputs.append(
                gated_delta_rule_decode(q, k, v, g, beta, pool, slots, normalize_qk=True)
            )
        if len(slots := batch.prefill_slots):
            qkv, g, beta = (x[count:] for x in inputs)
            qkv, conv_states = causal_conv1d(
                qkv, self._conv, batch.prefill_cu_seqlens, activation="silu",
                initial_state=conv_pool[slots], return_state=True,
            )  # fmt: skip
            q, k, v = self._heads(qkv)
            mixed, states = gated_delta_rule(
                q, k, v, g, beta, batch.prefill_cu_seqlens, normalize_qk=True,
                initial_state=pool[slots], return_state=True,
            )  # fmt: skip
            conv_pool[slots], pool[slots] = conv_states.float(), states
            outputs.append(mixed)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
