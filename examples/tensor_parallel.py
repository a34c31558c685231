"""Two MLP blocks shared between ranks, with one rank's gradients.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

import fusedops

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # every rank draws the whole weights, and keeps its part
x, norm_weight = torch.randn(16, 64).to(device).requires_grad_(), torch.ones(64, device=device)
blocks = (torch.randn(2, 3, 192, 64) / 8).to(device)

with fusedops.Communicator(max_tokens=16, hidden=64, dtype=x.dtype, device=device) as comm:
    y = residual = x
    for gate, up, down in blocks.tensor_split(size, dim=2)[rank]:
        y = fusedops.copy_to_ranks(y, comm)  # without it, x's gradient would be wrong
        partial_sums = fusedops.swiglu(F.linear(y, gate), F.linear(y, up)) @ down
        y, residual = fusedops.all_reduce_rms_norm(partial_sums, residual, norm_weight, comm)
    (grad,) = torch.autograd.grad(y[:, 0].sum(), x)
    comm.check()

y = residual = x
for gate, up, down in blocks:
    sums = fusedops.swiglu(F.linear(y, gate), F.linear(y, up)) @ down
    y, residual = fusedops.add_rms_norm(sums, residual, norm_weight)
torch.testing.assert_close(grad, torch.autograd.grad(y[:, 0].sum(), x)[0])
if rank == 0:
    print(f"{size} ranks give one rank's gradient")
dist.destroy_process_group()
