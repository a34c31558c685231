"""Tile sizes for linear attention. None depends on the batch, so no sequence's result does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fusedops.runtime.devices import KIB, DeviceFacts
from fusedops.runtime.sizes import ceil_div, clamp, next_power_of_2
from fusedops.runtime.tuning import Tunable


def chunk_size(key_dim: int, dtype: torch.dtype) -> int:
    """fp32 multiplies without tensor cores, and its tiles take twice the shared memory."""
    if dtype == torch.float32:
        return 32 if key_dim <= 128 else 16
    return 64


def padded_head_dims(key_dim: int, value_dim: int, dtype: torch.dtype) -> tuple[int, int]:
    """Small heads take whole tiles too: ptxas miscompiles some of the narrowest wgmmas."""
    tile = 16 if dtype == torch.float32 else 64
    return max(tile, next_power_of_2(key_dim)), tile * ceil_div(value_dim, tile)


@dataclass(frozen=True)
class PrepareConfig:
    block_k: int
    num_warps: int


def _prepare_rule(channel_decay: bool, dtype: torch.dtype, facts: DeviceFacts) -> PrepareConfig:
    if dtype == torch.float32:
        return PrepareConfig(16, 8)
    return PrepareConfig(32 if channel_decay else 128, 4)


def _prepare_alternatives(
    channel_decay: bool, dtype: torch.dtype, facts: DeviceFacts
) -> Iterator[PrepareConfig]:
    if dtype != torch.float32:
        yield PrepareConfig(64, 4)


prepare_config = Tunable("delta_prepare", _prepare_rule, _prepare_alternatives)


@dataclass(frozen=True)
class ScanConfig:
    block_v: int  # the state's value features that one program carries
    num_warps: int
    num_stages: int


def _scan(
    block_v: int,
    num_warps: int,
    key_dim: int,
    channel_decay: bool,
    dtype: torch.dtype,
    facts: DeviceFacts,
) -> ScanConfig:
    chunk = chunk_size(key_dim, dtype)
    columns = (2 + channel_decay) * key_dim + 3 * chunk + block_v
    stage_bytes = chunk * columns * dtype.itemsize + 2 * KIB
    # Tiles pass through shared memory to change their layout.
    reserved_bytes = block_v * max(key_dim, chunk) * dtype.itemsize
    return ScanConfig(block_v, num_warps, facts.stages_that_fit(stage_bytes, 3, reserved_bytes))


def _scan_rule(
    key_dim: int, channel_decay: bool, dtype: torch.dtype, facts: DeviceFacts
) -> ScanConfig:
    if dtype == torch.float32:
        return _scan(16, 8, key_dim, channel_decay, dtype, facts)
    # wgmma needs 64 rows, and then takes every intermediate from registers. With wider keys those
    # would spill, and mma.sync's loop is half as long.
    if facts.has_wgmma and key_dim <= 128:
        return _scan(64, 4, key_dim, channel_decay, dtype, facts)
    return _scan(32, 8, key_dim, channel_decay, dtype, facts)


def _scan_alternatives(
    key_dim: int, channel_decay: bool, dtype: torch.dtype, facts: DeviceFacts
) -> Iterator[ScanConfig]:
    rule = _scan_rule(key_dim, channel_decay, dtype, facts)
    yield replace(rule, num_stages=min(rule.num_stages, 2))
    if dtype != torch.float32:
        yield _scan(32, 4, key_dim, channel_decay, dtype, facts)
        if facts.has_wgmma:
            yield _scan(32, 8, key_dim, channel_decay, dtype, facts)
            yield _scan(64, 8, key_dim, channel_decay, dtype, facts)


scan_config = Tunable("delta_scan", _scan_rule, _scan_alternatives)


@dataclass(frozen=True)
class ChunkGradConfig:
    block_k: int
    block_v: int
    num_warps: int
    num_stages: int


def _chunk_grad_rule(
    channel_decay: bool, dtype: torch.dtype, facts: DeviceFacts
) -> ChunkGradConfig:
    if dtype == torch.float32:
        return ChunkGradConfig(32, 16, 8, 1)
    if channel_decay:
        return ChunkGradConfig(32, 32, 4, 3)
    # Four warps would spill. Hopper's shared memory holds enough to read each state only once.
    return ChunkGradConfig(128, 64, 8, 2) if facts.has_wgmma else ChunkGradConfig(32, 32, 8, 2)


def _chunk_grad_alternatives(
    channel_decay: bool, dtype: torch.dtype, facts: DeviceFacts
) -> Iterator[ChunkGradConfig]:
    if dtype != torch.float32:
        yield ChunkGradConfig(64, 32, 8, 3)
        yield ChunkGradConfig(32, 32, 4, 3)
        if not channel_decay:
            yield ChunkGradConfig(64, 32, 4, 3)


chunk_grad_config = Tunable("delta_chunk_grad", _chunk_grad_rule, _chunk_grad_alternatives)


@dataclass(frozen=True)
class DecodeConfig:
    block_v: int
    num_warps: int


def _decode_rule(key_dim: int, facts: DeviceFacts) -> DecodeConfig:
    # A row of the tile is one cache line, and a thread has eight 128-bit loads in flight.
    return DecodeConfig(32, clamp(key_dim // 32, 1, 8))


def _decode_alternatives(key_dim: int, facts: DeviceFacts) -> Iterator[DecodeConfig]:
    warps = _decode_rule(key_dim, facts).num_warps
    yield DecodeConfig(64, warps)
    yield DecodeConfig(64, 2 * warps)
    yield DecodeConfig(128, 2 * warps)


decode_config = Tunable("delta_decode", _decode_rule, _decode_alternatives)


@dataclass(frozen=True)
class ConvConfig:
    block_tokens: int
    block_channels: int
    num_warps: int


def _conv_rule(width: int, is_backward: bool, facts: DeviceFacts) -> ConvConfig:
    # A warp spans the channels. Backward and wide windows leave registers for fewer of them.
    return ConvConfig(128, 256 >> (is_backward + (width > 4)), 4)


def _conv_alternatives(width: int, is_backward: bool, facts: DeviceFacts) -> Iterator[ConvConfig]:
    rule = _conv_rule(width, is_backward, facts)
    yield replace(rule, block_tokens=256)
    yield replace(rule, block_channels=rule.block_channels // 2)


conv_config = Tunable("causal_conv", _conv_rule, _conv_alternatives)
