"""Seeded inputs for the ops, on any device. On the meta device they hold no data."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fusedops.attention.ops import AttentionPlan, plan_attention
from fusedops.comm.memory import bytes_needed, regions_of
from fusedops.comm.ops import Communicator
from fusedops.devtools.shapes import ModelShape
from fusedops.moe.ops import ExpertCommunicator
from fusedops.runtime.launch import device_facts
from fusedops.runtime.sizes import ceil_div


class PagedBatch(NamedTuple):
    """`paged_attention`'s positional arguments."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    cu_seqlens_q: Tensor
    seqlens_k: Tensor

    def with_fp8_cache(self) -> "PagedBatch":
        """In e4m3, or in e5m2 on a card without it."""
        has_e4m3 = device_facts(self.q).has_e4m3
        dtype = torch.float8_e4m3fn if has_e4m3 else torch.float8_e5m2
        return self._replace(k_cache=self.k_cache.to(dtype), v_cache=self.v_cache.to(dtype))


class MlaBatch(NamedTuple):
    """`mla_attention`'s positional arguments."""

    q_latent: Tensor
    q_rope: Tensor
    latent_cache: Tensor
    rope_cache: Tensor
    page_table: Tensor
    cu_seqlens_q: Tensor
    seqlens_k: Tensor

    @classmethod
    def of(cls, batch: PagedBatch, latent_dims: tuple[int, int]) -> "MlaBatch":
        """From a batch at `ModelShape.with_latent_heads`, whose V goes unused."""
        sizes = list(latent_dims)
        parts = *batch.q.split(sizes, 2), *batch.k_cache[:, :, 0].split(sizes, 2)
        return cls._make((*parts, *batch[3:]))


class Inputs:
    def __init__(
        self, device: torch.device | str, dtype: torch.dtype = torch.bfloat16, seed: int = 0
    ) -> None:
        self.device, self.dtype = torch.device(device), dtype
        self._host_rng = torch.Generator().manual_seed(seed)
        on_gpu = self.device.type == "cuda"
        self._rng = torch.Generator(self.device).manual_seed(seed) if on_gpu else self._host_rng

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return tensor if tensor.is_meta else tensor.normal_(std=std, generator=self._rng)

    def weight(self, *shape: int) -> Tensor:
        """Scaled so that a GEMM keeps the size of its input."""
        return self.normal(*shape, std=shape[-1] ** -0.5)

    def indices(self, values: Sequence[int] | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self.device, torch.int32)

    def boundaries(self, lengths: Sequence[int]) -> Tensor:
        return self.indices([0, *accumulate(lengths)])

    def rope_tables(self, num_positions: int, head_dim: int) -> tuple[Tensor, Tensor]:
        angles = self.normal(num_positions, head_dim // 2, dtype=torch.float32)
        return angles.cos(), angles.sin()

    def routing(self, num_tokens: int, model: ModelShape) -> tuple[Tensor, Tensor]:
        """Weights and ids, with every expert equally likely."""
        logits = torch.randn(num_tokens, model.num_experts, generator=self._host_rng)
        best, ids = logits.topk(model.top_k)
        return best.softmax(-1).to(self.device), self.indices(ids)

    def targets(self, num_tokens: int, vocab: int, ignored_share: float = 0.0) -> Tensor:
        """int64 labels, with -100 for those that are ignored."""
        ids = torch.randint(vocab, (num_tokens,), generator=self._host_rng)
        is_ignored = torch.rand(num_tokens, generator=self._host_rng) < ignored_share
        return ids.masked_fill(is_ignored, -100).to(self.device)

    def sampling(self, rows: int, vocab: int, top_k: int, top_p: float) -> tuple[Tensor, ...]:
        """`sample`'s arguments, at a temperature of 1."""
        ones = torch.ones(rows, device=self.device)
        keys = self.indices(torch.randint(2**31, (rows, 2), generator=self._host_rng))
        logits = self.normal(rows, vocab, std=2.5) + 8
        return logits, ones, 0 * ones, self.indices([top_k] * rows), top_p * ones, keys

    def delta_tokens(
        self, tokens: int, key_heads: int, heads: int, dim: int, by_channel: bool = False
    ) -> tuple[Tensor, ...]:
        """`gated_delta_rule`'s q, k, v, g and beta. A state lasts for a few dozen tokens."""
        q, k, v = (self.normal(tokens, count, dim) for count in (key_heads, key_heads, heads))
        g = self.normal(tokens, heads, *[dim] * by_channel, std=0.05, dtype=torch.float32)
        return q, k, v, -g.abs(), self.normal(tokens, heads).sigmoid()

    def communicator(self, tokens: int, hidden: int, multimem: bool = False) -> Communicator:
        """On the meta device it stands for one of eight ranks."""
        sizes: dict[str, Any] = {"max_tokens": tokens, "hidden": hidden, "dtype": self.dtype}
        if self.device.type != "meta":
            return Communicator(**sizes, device=self.device, multimem=multimem)
        comm = Communicator(**sizes, device=self.device)
        nbytes = bytes_needed(tokens * hidden, self.dtype)
        memories = [self.normal(nbytes, dtype=torch.uint8) for _ in range(8)]
        comm._link.regions = regions_of(memories, self.dtype, multicast=2**40)
        comm._link.ranks.size = comm.world_size = len(memories)
        comm._link.has_multimem = multimem
        return comm

    def expert_communicator(self, tokens: int, model: ModelShape) -> ExpertCommunicator:
        """On the meta device it stands for one of eight ranks, or of as many as share E."""
        comm = ExpertCommunicator(
            max_tokens=tokens, hidden=model.hidden, top_k=model.top_k, dtype=self.dtype,
            device=self.device,
        )  # fmt: skip
        if self.device.type == "meta":
            link = comm._link
            link.ranks.size = comm.world_size = math.gcd(8, model.num_experts)
            memories = [self.normal(link.peer_bytes, dtype=torch.uint8)] * comm.world_size
            link.regions = link.regions_of(memories)
        return comm

    def paged_batch(
        self,
        model: ModelShape,
        q_lengths: Sequence[int],
        k_lengths: Sequence[int],
        page_size: int,
        shared_keys: int = 0,
    ) -> PagedBatch:
        """Pages are scattered, as they are in a cache that has been in use."""
        shared = shared_keys // page_size
        counts = [shared, *(ceil_div(length, page_size) - shared for length in k_lengths)]
        prefix, *own = torch.randperm(sum(counts), generator=self._host_rng).split(counts)
        table = pad_sequence([torch.cat([prefix, pages]) for pages in own], batch_first=True)
        self._host_indices = (
            table,
            torch.tensor([0, *accumulate(q_lengths)]),
            torch.tensor(k_lengths),
        )
        cache_shape = (sum(counts), page_size, model.kv_heads, model.head_dim)
        return PagedBatch(
            self.normal(sum(q_lengths), model.q_heads, model.head_dim),
            self.normal(*cache_shape),
            self.normal(*cache_shape),
            *map(self.indices, self._host_indices),
        )

    def plan(self, batch: PagedBatch) -> AttentionPlan:
        """For the latest `paged_batch`, whose indices may be on a device with no data."""
        _, page_size, kv_heads, head_dim = batch.k_cache.shape
        return plan_attention(
            *self._host_indices,
            num_q_heads=batch.q.shape[1],
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            page_size=page_size,
            causal=True,
            device=self.device,
        )
