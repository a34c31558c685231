# mypy: disable-error-code="valid-type,attr-defined"
"""Loads the weights that blocks ask for: sliced for this rank, converted, and on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fusedops.checkpoints.cache_scales import read_cache_scales
from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.schemes.base import MIN_HEAD_ACT_BITS, SchemeReader
from fusedops.checkpoints.sharding import Modules, Shard, Span, take_spans, total_size, whole
from fusedops.engine.model.linear import (
    DenseLinear,
    ExpertLinear,
    Linear,
    QuantizedLinear,
    SplitLinear,
    fastest_dense_linear,
)
from fusedops.engine.model.rope import RopeSpec, RopeTable
from fusedops.engine.parallel.group import TpGroup
from fusedops.gemm.ops import QuantizedWeight, quantize_weight


@dataclass
class CheckpointLoader:
    """The `WeightLoader` for a checkpoint, whose methods that protocol describes."""

    checkpoint: Checkpoint
    reader: SchemeReader | None  # None for a float checkpoint
    dtype: torch.dtype
    device: torch.device
    # It quantizes a float checkpoint's weights as they load, and overrides a reader's choice.
    act_bits: int | None
    max_model_len: int
    shard: Shard
    tp_group: TpGroup | None = None
    repacks: bool = True  # the quantizer needs float weights as plain tensors
    quantizes_lm_head: bool = False
    has_fp8_cache: bool = False
    weight_format: str = "int4"  # what float weights are quantized to
    _rope_tables: dict[RopeSpec, RopeTable] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return name in self.checkpoint or self.checkpoint.has_module(name)

    def tensor(self, name: str, *dims: Span, dtype: torch.dtype | None = None) -> Tensor:
        stored = self.checkpoint.read(name, *(span.size for span in dims))
        return self._concatenate([stored[tuple(span.as_slice() for span in dims)]], dtype=dtype)

    def skip(self, *modules: str) -> None:
        self.checkpoint.skip(*modules)

    def float_weight(
        self, module: str, n: Span, k: Span, dtype: torch.dtype | None = None
    ) -> Tensor:
        if not (reader := self._reader_of(module)):
            return self.tensor(f"{module}.weight", n, k, dtype=dtype)
        weight = reader.read_one(self.checkpoint, module, [n], k)
        return self._concatenate([weight.dequantize()], dtype=dtype)

    def vocabulary_table(self, name: str, vocab_size: int, hidden_size: int) -> Tensor:
        module = name.removesuffix(".weight")
        if self._reader_of(module):
            raise ValueError(f"{self.checkpoint.folder}: a quantized {module} is not supported")
        span = self.shard.vocabulary(vocab_size)
        rows = self.checkpoint.read(name, vocab_size, hidden_size)[span.as_slice()]
        return self._concatenate([rows, rows.new_zeros(span.length - len(rows), hidden_size)])

    def lm_head(self, source: str | Tensor, vocab_size: int, hidden_size: int) -> Linear:
        if isinstance(source, str):
            if reader := self._reader_of(source):
                return self._stored_lm_head(reader, source, vocab_size, hidden_size)
            source = self.vocabulary_table(source, vocab_size, hidden_size)
        if not self.quantizes_lm_head:
            return fastest_dense_linear(source)
        act_bits = max(self.act_bits or 0, MIN_HEAD_ACT_BITS)
        return QuantizedLinear(_quantize("lm_head", source), None, act_bits)

    def linear(self, prefix: str, layouts: Sequence[Modules], k: Span, has_bias: bool) -> Linear:
        named = [{f"{prefix}.{name}": n for name, n in layout.items()} for layout in layouts]
        modules = next((each for each in named if self.has(next(iter(each)))), named[0])
        if any(readers := list(map(self._reader_of, modules))):
            reader = readers[0] if all(readers) else None
            weight = reader.read(self.checkpoint, modules, k) if reader else None
            if weight is None:
                own_layouts = ({name.removeprefix(f"{prefix}."): n} for name, n in modules.items())
                return SplitLinear([self.linear(prefix, [m], k, has_bias) for m in own_layouts])
            return self._quantized_linear(weight, self._bias(modules, k) if has_bias else None)
        floats, bias = self._read_floats(modules, k), self._bias(modules, k) if has_bias else None
        if self._quantizes_floats or not self.repacks:
            return self._float_linear(" or ".join(modules), floats, bias)
        return fastest_dense_linear(floats, bias)

    def stacked_experts(
        self,
        name: str,
        experts: Span,
        n: Sequence[Span],
        k: Span,
        has_bias: bool,
        is_transposed: bool,
    ) -> ExpertLinear:
        bias, num_experts, own = None, experts.size, experts.as_slice()
        if has_bias:
            bias_name = f"{name}.bias" if f"{name}.bias" in self.checkpoint else f"{name}_bias"
            stored = self.checkpoint.read(bias_name, num_experts, total_size(n))[own]
            bias = self._concatenate(take_spans(stored, n, 1), dim=1) if k.start == 0 else None
        if reader := self._reader_of(name):
            weight = reader.read_stacked(self.checkpoint, name, num_experts, n, k)
            weight = weight.shard(0, experts.start // experts.length, num_experts // experts.length)
            return self._quantized_linear(weight, bias)
        if is_transposed:
            stored = self.checkpoint.read(name, num_experts, k.size, total_size(n)).mT
        else:
            stored = self.checkpoint.read(name, num_experts, total_size(n), k.size)
        parts = take_spans(stored[own, :, k.as_slice()], n, 1)
        return self._float_linear(name, self._concatenate(parts, dim=1), bias)

    def separate_experts(self, modules: Modules, num_experts: int, k: Span) -> ExpertLinear:
        reader = self.reader
        weight = reader.read_experts(self.checkpoint, modules, k, num_experts) if reader else None
        if weight is not None:
            return self._quantized_linear(weight, None)
        floats = self._read_floats(modules, k).unflatten(0, (num_experts, -1))
        return self._float_linear(f"{next(iter(modules))} or another expert", floats, None)

    def cache_scales(self, attention: str, heads: Span) -> tuple[Tensor, Tensor] | None:
        if not self.has_fp8_cache:
            return None
        is_required = self.reader is not None and self.reader.has_cache_scales
        if (scales := read_cache_scales(self.checkpoint, attention, heads, is_required)) is None:
            return None
        return scales[0].to(self.device), scales[1].to(self.device)

    def rope_table(self, spec: RopeSpec) -> RopeTable:
        if spec not in self._rope_tables:
            self._rope_tables[spec] = spec.table(self.max_model_len, self.device)
        return self._rope_tables[spec]

    @property
    def _quantizes_floats(self) -> bool:
        """What a quantized checkpoint left in floats stays so."""
        return self.act_bits is not None and self.reader is None

    def _reader_of(self, module: str) -> SchemeReader | None:
        """Return the reader if this module is quantized."""
        is_quantized = self.reader and self.reader.is_quantized(self.checkpoint, module)
        return self.reader if is_quantized else None

    def _stored_lm_head(
        self, reader: SchemeReader, name: str, vocab_size: int, hidden_size: int
    ) -> Linear:
        if vocab_size % self.shard.world_size:
            raise ValueError(
                f"tensor_parallel_size is {self.shard.world_size}, which doesn't divide the "
                f"{vocab_size} rows of a quantized lm_head"
            )
        rows = self.shard.vocabulary(vocab_size)
        weight = reader.read_one(self.checkpoint, name, [rows], whole(hidden_size))
        act_bits = reader.choose_head_act_bits(weight, self.device, self.act_bits)
        return QuantizedLinear(weight.to(self.device), None, act_bits)

    def _quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None) -> QuantizedLinear:
        act_bits = self.act_bits
        if self.reader is not None:
            act_bits = self.reader.choose_act_bits(weight, self.device, act_bits)
        assert act_bits is not None
        return QuantizedLinear(weight.to(self.device), bias, act_bits)

    def _float_linear(self, name: str, weight: Tensor, bias: Tensor | None) -> ExpertLinear:
        if not self._quantizes_floats:
            return DenseLinear(weight, bias)
        return self._quantized_linear(_quantize(name, weight, self.weight_format), bias)

    def _read_floats(self, modules: Modules, k: Span) -> Tensor:
        parts = []
        for module, n in modules.items():
            stored = self.checkpoint.read(f"{module}.weight", total_size(n), k.size)
            parts += take_spans(stored[:, k.as_slice()], n, 0)
        return self._concatenate(parts)

    def _bias(self, modules: Modules, k: Span) -> Tensor | None:
        parts = []
        for module, n in modules.items():
            parts += take_spans(self.checkpoint.read(f"{module}.bias", total_size(n)), n, 0)
        # The ranks of a row-parallel layer add up their outputs, so only the first has the bias.
        return self._concatenate(parts) if k.start == 0 else None

    def _concatenate(
        self, parts: list[Tensor], dim: int = 0, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Copy straight from the mapped files into one new tensor on the device."""
        sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
        shape[dim] = sum(sizes)
        joined = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        for target, part in zip(joined.split(sizes, dim), parts, strict=True):
            target.copy_(part)
        return joined


def _quantize(name: str, weight: Tensor, format: str = "int4") -> QuantizedWeight:
    try:
        return quantize_weight(weight, format=format)
    except ValueError as error:
        raise ValueError(f"{name} can't be quantized: {error}") from None
