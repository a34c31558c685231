"""TokenWeave's split: where to cut a step in two, so that one half computes while the other
communicates.
"""

import torch

from fusedops.engine.config import ModelConfig
from fusedops.engine.scheduler import Chunk
from fusedops.engine.sharding import mlp_widths
from fusedops.runtime.devices import facts_of
from fusedops.runtime.sizes import ceil_div

_TILE_TOKENS, _TILE_COLUMNS = 128, 256  # cuBLAS's usual tile for large products on Hopper


def split_step(
    chunks: list[Chunk], config: ModelConfig, device: torch.device, min_tokens: int | None
) -> list[list[Chunk]]:
    """The step whole, or its two halves. `config` is this rank's."""
    if (
        min_tokens is None
        or (tokens := sum(end - start for _, start, end, _ in chunks)) < min_tokens
    ):
        return [chunks]
    hidden, head_dim, width = config.hidden_size, config.head_dim, mlp_widths(config)[-1]
    width *= config.experts.top_k if config.experts else 1
    products = [
        ((config.num_heads + 2 * config.num_kv_heads) * head_dim, hidden),
        (hidden, config.num_heads * head_dim),
        (2 * width, hidden),
        (hidden, width),
    ]
    cut = find_cut(tokens, products, facts_of(device).num_sms if device.type == "cuda" else None)
    return [chunks] if cut is None else cut_chunks(chunks, cut)


def find_cut(tokens: int, products: list[tuple[int, int]], num_sms: int | None) -> int | None:
    """The first half's tokens. `products` has each GEMM's outputs and inputs.

    The largest must gain no wave. Of such cuts, take the one that costs the others least, and then
    the nearest to the middle. A CPU has no SMs, and no waves.
    """
    if num_sms is None:
        return tokens // 2 or None

    def added_waves(cut: int, columns: int) -> int:
        def waves(rows: int) -> int:
            tiles = ceil_div(rows, _TILE_TOKENS) * ceil_div(columns, _TILE_COLUMNS)
            return ceil_div(tiles, num_sms)

        return waves(cut) + waves(tokens - cut) - waves(tokens)

    def cost(cut: int) -> tuple[int, int]:
        added = sum(added_waves(cut, columns) * depth for columns, depth in products)
        return added, abs(2 * cut - tokens)

    columns, _ = max(products, key=lambda shape: shape[0] * shape[1])
    # A smaller part would hide little of the larger one's exchange.
    cuts = (cut for cut in range(0, tokens, _TILE_TOKENS) if tokens <= 4 * cut <= 3 * tokens)
    return min((cut for cut in cuts if not added_waves(cut, columns)), key=cost, default=None)


def cut_chunks(chunks: list[Chunk], cut: int) -> list[list[Chunk]]:
    """A chunk may be cut too: in each layer the first half's keys are cached before the second's
    attention reads them.
    """
    first, second = [], []
    for sequence, start, end, is_last in chunks:
        middle = min(start + max(cut, 0), end)
        if middle > start:
            first.append((sequence, start, middle, is_last and middle == end))
        if middle < end:
            second.append((sequence, middle, end, is_last))
        cut -= end - start
    return [first, second]
