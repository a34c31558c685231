"""The ops in a model of one's own: a small MoE decoder block that trains under torch.compile."""

import torch
from torch import nn

import fusedops


class Block(nn.Module):
    def __init__(self, hidden: int = 128, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = (
            fusedops.nn.RMSNorm(hidden),
            fusedops.nn.RMSNorm(hidden),
        )
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.experts = fusedops.nn.MoE(hidden, intermediate_size=64, num_experts=4, top_k=2)
        angles = torch.outer(torch.arange(512), 1e4 ** -torch.linspace(0, 1, hidden // heads // 2))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(
        self, x: torch.Tensor, positions: torch.Tensor, cu_seqlens: torch.Tensor
    ) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(1, (3, self.heads, -1)).unbind(1)
        q, k = fusedops.rope(q, k, positions, self.cos, self.sin)
        attended = fusedops.packed_attention(q, k, v, cu_seqlens, causal=True)
        normed, x = self.mlp_norm(self.out(attended.flatten(1)), residual=x)
        return x + self.experts(normed)


with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    block, x = Block(), torch.randn(12, 128)
    # Two sequences, of 5 and 7 tokens, end to end.
    positions, cu_seqlens = torch.tensor([*range(5), *range(7)]), torch.tensor([0, 5, 12])

compiled, optimizer = torch.compile(block, fullgraph=True), torch.optim.AdamW(block.parameters())
losses = []
for _ in range(10):
    loss = compiled(x, positions, cu_seqlens).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
