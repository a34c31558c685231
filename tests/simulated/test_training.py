"""A patched model's training step, with the kernels that an H100 chooses by default."""

import copy

import pytest
import torch

import gpusim
from tests.integrations.pairs import pair, tokens, with_gradients
from tests.simulated.support import needs_hopper

pytestmark = [pytest.mark.simulator, pytest.mark.slow, needs_hopper]


@pytest.mark.parametrize(
    ("is_deterministic", "kernels"),
    [
        (False, {"attention_hopper_kernel", "attention_backward_hopper_kernel"}),
        (True, {"attention_key_grad_tma_kernel", "attention_query_grad_tma_kernel"}),
    ],
)
def test_a_patched_llama_trains_on_hoppers_attention(request, is_deterministic, kernels):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    (patched, plain), ids = pair("llama", head_dim=64), tokens(2, 150)

    def gradients(model):
        _, grads = with_gradients(model, model(ids).logits.float())
        return torch.cat([grad.flatten() for grad in grads.values()])

    exact, rounded = gradients(plain), gradients(copy.deepcopy(plain).bfloat16())
    gradients(patched.bfloat16())  # which holds the trials
    with gpusim.interleaved(seed=0), gpusim.count_launches() as launches:
        ours = gradients(patched)
    assert kernels <= {launch.kernel for launch in launches}
    assert (ours - exact).norm() <= 2 * (rounded - exact).norm()
