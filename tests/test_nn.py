import pytest
import torch
import torch.nn.functional as F

import fusedops
from tests.support import DEVICE, randn


def test_rms_norm_takes_torchs_state_dict_and_a_residual(backend):
    theirs, x = torch.nn.RMSNorm(24, 1e-3, device=DEVICE), randn(2, 3, 24)
    theirs.weight.detach().normal_()
    ours = fusedops.nn.RMSNorm(24, 1e-3, device=DEVICE)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close([ours(x), *ours(x, x)], [theirs(x), theirs(2 * x), 2 * x])
    assert ours.bfloat16()(x).dtype == torch.float32


def test_moe_is_a_weighted_sum_of_its_experts_and_trains_its_router(backend):
    layer, x = fusedops.nn.MoE(16, 8, 4, 2, device=DEVICE), randn(2, 3, 16)
    y, logits = layer(x, return_router_logits=True)
    best, ids = layer.gate(x).topk(2)
    gate, up = torch.einsum("bth,eih->btei", x, layer.gate_up_proj).chunk(2, -1)
    each = torch.einsum("btei,ehi->bteh", F.silu(gate) * up, layer.down_proj)
    expected = (each.take_along_dim(ids[..., None], 2) * best.softmax(-1)[..., None]).sum(2)
    torch.testing.assert_close([y, logits], [expected, layer.gate(x)])
    ours, theirs = (torch.autograd.grad(z.sum(), [*layer.parameters()]) for z in (y, expected))
    torch.testing.assert_close(ours, theirs)


def test_moe_refuses_bad_options_when_it_is_made():
    with pytest.raises(ValueError, match="top_k is 5"):
        fusedops.nn.MoE(16, 8, 4, 5)
    with pytest.raises(ValueError, match="activation is 'relu'"):
        fusedops.nn.MoE(16, 8, 4, 2, activation="relu")
