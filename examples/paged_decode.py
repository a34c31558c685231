"""A decode loop over a paged cache: append each new key, refresh the plan, attend."""

import torch

import fusedops

PAGE_SIZE, Q_HEADS, KV_HEADS, HEAD_DIM = 16, 8, 2, 64
device = "cuda" if torch.cuda.is_available() else "cpu"
k_cache, v_cache = torch.randn(2, 8, PAGE_SIZE, KV_HEADS, HEAD_DIM, device=device).bfloat16()

# Two sequences whose prompts are already cached. They share page 0. The books stay on the host.
page_table, seqlens_k = torch.tensor([[0, 1, 2], [0, 5, 6]]), torch.tensor([20, 30])
cu_seqlens_q = torch.tensor([0, 1, 2])
plan = fusedops.plan_attention(
    page_table, cu_seqlens_q, seqlens_k, causal=True, device=device,
    num_q_heads=Q_HEADS, num_kv_heads=KV_HEADS, head_dim=HEAD_DIM, page_size=PAGE_SIZE,
)  # fmt: skip

for _ in range(4):
    slots = page_table[[0, 1], seqlens_k // PAGE_SIZE] * PAGE_SIZE + seqlens_k % PAGE_SIZE
    seqlens_k += 1
    plan.update(page_table, cu_seqlens_q, seqlens_k)  # once per step, for all the layers
    indices = [tensor.to(device) for tensor in (page_table, cu_seqlens_q, seqlens_k)]

    # A model would compute these, in each layer.
    q, k, v = (k_cache.new_empty(2, n, HEAD_DIM).normal_() for n in (Q_HEADS, KV_HEADS, KV_HEADS))
    fusedops.append_kv(k, v, k_cache, v_cache, slots.to(device))
    out = fusedops.paged_attention(q, k_cache, v_cache, *indices, causal=True, plan=plan)
print(f"lengths {seqlens_k.tolist()}, output {list(out.shape)}")
