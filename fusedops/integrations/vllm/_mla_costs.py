"""Decides which of a step's MLA sequences attend to the latents, and which to expanded keys."""

import torch
from torch import Tensor


def count_absorbed(
    new: Tensor, cached: Tensor, least: int, latent_dim: int, nope_dim: int, value_dim: int
) -> int:
    """Return how many of the first sequences to absorb, `least` or more, for the fewest FLOPs.

    Absorbing costs more for each pair of a query and a key, and saves expanding the cached keys.
    At DeepSeek's sizes it wins on a long context up to 170 new tokens. vLLM sorts a step's
    sequences by their new tokens, and can only split them in two.
    """
    new, cached, head_dim = new[least:].double(), cached[least:].double(), nope_dim + value_dim
    pairs = new * (cached + (new + 1) / 2)
    extra = pairs * (2 * latent_dim - head_dim) - cached * latent_dim * head_dim
    return least + int(torch.cat([extra.new_zeros(1), extra.cumsum(0)]).argmin())
