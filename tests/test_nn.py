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


def test_functional_call_reads_a_weight_by_its_own_settings():
    floats, x = torch.randn(16, 128), torch.randn(3, 128)
    layer, other = (
        fusedops.nn.QuantizedLinear(fusedops.quantize_weight(floats, rotate=rotate), act_bits=bits)
        for rotate, bits in ((True, 4), (False, 16))
    )
    assert layer.packed_weight.codes.shape == other.packed_weight.codes.shape
    before = layer(x)
    assert torch.equal(torch.func.functional_call(layer, other.state_dict(), x), other(x))
    with pytest.raises(ValueError, match="give its layout too"):
        torch.func.functional_call(layer, {k: p.detach() for k, p in other.named_parameters()}, x)
    assert torch.equal(layer(x), before)

    call = torch.compile(lambda state: torch.func.functional_call(layer, state, x), backend="eager")
    assert torch.equal(call(dict(layer.state_dict())), before)
    with pytest.raises(RuntimeError, match="can't take another layout"):
        call(dict(other.state_dict()))
