"""RoPE frequencies, and the cos and sin tables made from them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class RopeTable(NamedTuple):
    cos: Tensor  # [max_model_len, rotary_dim / 2]
    sin: Tensor


@dataclass(frozen=True)
class RopeSpec:
    """One layer's rotary embedding, with any scaling already applied to its frequencies."""

    inv_freq: tuple[float, ...]  # [rotary_dim / 2]
    attention_factor: float
    max_positions: int

    def table(self, num_positions: int, device: torch.device) -> RopeTable:
        inv_freq = torch.tensor(self.inv_freq, dtype=torch.float32)
        angles = torch.outer(torch.arange(num_positions).float(), inv_freq)
        cos, sin = angles.cos() * self.attention_factor, angles.sin() * self.attention_factor
        return RopeTable(cos.to(device), sin.to(device))
