"""What the fused LM head costs, counted: memory, FLOPs and bytes. And its largest sizes."""

import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fusedops as fo
from fusedops.loss import reference
from fusedops.loss.call import LossCall, LossTerms, Needs, Stats
from fusedops.loss.configs import fits_one_chunk
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.launch import send_meta_launches_to
from gpusim import simulated_card
from tests.support import DEVICE, assert_accurate, counted, needs_triton, randn

BF16 = torch.bfloat16


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made in the block hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.live |= storages_in(result) - storages_in(args)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def storages_in(nest):
    return {each.untyped_storage() for each in pytree.tree_leaves(nest) if torch.is_tensor(each)}


def working_bytes(forward, backward, tokens, hidden, vocab, device):
    """The peak of forward and backward, less the weight's gradient. x's is counted in."""
    x, weight = (torch.zeros(rows, hidden, dtype=BF16, device=device) for rows in (tokens, vocab))
    call = LossCall(x.new_zeros(tokens, dtype=torch.int64), None, None, 1.0, -100, True, False)
    with PeakMemory() as memory:
        stats = Stats._make(forward(x, weight, call)[:4])
        backward(x, weight, call, stats, stats, Needs(True, True, False))
    return memory.peak - weight.nbytes


@needs_triton
@pytest.mark.parametrize("arch", ["sm_90", "sm_86"])
def test_the_kernels_memory_grows_with_tokens_and_not_with_the_vocabulary(arch):
    from fusedops.loss.kernels.backward import linear_log_softmax_backward
    from fusedops.loss.kernels.forward import linear_log_softmax

    count = partial(working_bytes, linear_log_softmax, linear_log_softmax_backward, device="meta")
    with send_meta_launches_to(SimpleNamespace(facts=KNOWN_DEVICES[arch], take=lambda *_: None)):
        at_llama_3 = count(8192, 4096, 128256)
        assert 3 * 8192 * 4096 * 2 < at_llama_3 < 0.48e9
        assert count(8192, 4096, 8 * 128256) == at_llama_3
        assert count(4 * 8192, 4096, 128256) <= 4 * at_llama_3


def test_the_reference_never_holds_the_logits_either():
    functions = reference.linear_log_softmax, reference.linear_log_softmax_backward
    small, large = (working_bytes(*functions, 64, 8, vocab, "cpu") for vocab in (8192, 65536))
    assert small == large < 64 * 65536 * 4 / 4


def summed_loss_bytes(module, tokens, hidden, vocab, device, trains_weight=True):
    """The same for a scalar loss."""
    x, weight = (torch.zeros(rows, hidden, dtype=BF16, device=device) for rows in (tokens, vocab))
    call = LossCall(x.new_zeros(tokens, dtype=torch.int64), None, None, 1.0, -100, False, False)
    needs, defers = Needs(True, trains_weight, False), fits_one_chunk(tokens, hidden)
    with PeakMemory() as memory:
        saved = module.linear_cross_entropy(
            x, weight, call, LossTerms(0.0, 0.0), needs, trains_weight and defers
        )
        module.linear_cross_entropy_backward(x, weight, None, saved, saved.loss, needs)
    return memory.peak - trains_weight * weight.nbytes


@needs_triton
def test_a_scalar_losses_memory_has_a_term_in_v_and_one_in_t_but_none_in_both():
    from fusedops.loss.kernels import summed_loss

    count = partial(summed_loss_bytes, summed_loss, hidden=4096, vocab=128256, device="meta")
    sink = SimpleNamespace(facts=KNOWN_DEVICES["sm_90"], take=lambda *_: None)
    with send_meta_launches_to(sink):
        for tokens in (1024, 8192, 8193, 65536):
            per_token = 12 * tokens * 4096 + 5e7
            assert count(tokens) < min(4 * 4096, 2 * tokens) * 128256 + per_token
            assert count(tokens, trains_weight=False) < 2 * 1024 * 128256 + per_token


@pytest.mark.parametrize("tokens", [8192, 32768])
def test_accumulating_into_a_tied_head_adds_only_the_earlier_gradient(tokens):
    weight = torch.empty(128256, 4096, dtype=BF16, device="meta", requires_grad=True)
    ids, losses = weight.new_zeros(tokens, dtype=torch.int64), []
    with PeakMemory() as memory:
        for _ in range(3):
            losses.append(fo.linear_cross_entropy(F.embedding(ids, weight), weight, ids))
            losses[-1].backward()
    assert memory.peak < 2 * weight.nbytes + 4 * weight.numel() + 12 * tokens * 4096
    assert sum(storage.nbytes() for storage in memory.live) < weight.nbytes + 100


def test_the_references_scalar_loss_has_no_term_in_both_either():
    def growth_with_v(tokens):
        small, large = (summed_loss_bytes(reference, tokens, 8, v, "cpu") for v in (1024, 2048))
        return large - small

    assert growth_with_v(512) == growth_with_v(2048)


def launches_of(targets, reduction, trains_x=True, trains_weight=True, is_grad_enabled=True):
    x = torch.randn(len(targets), 256, dtype=BF16, requires_grad=trains_x)
    weight = torch.randn(256, 256, dtype=BF16, requires_grad=trains_weight)
    with counted() as launches, torch.set_grad_enabled(is_grad_enabled):
        loss = fo.linear_cross_entropy(x, weight, targets, reduction=reduction).sum()
        if is_grad_enabled:
            loss.backward()
    return {launch.kernel.removesuffix("_kernel"): launch.total for launch in launches}


@pytest.mark.parametrize(
    ("reduction", "frozen", "gemms"),
    [
        ("mean", {}, 3),
        ("mean", {"trains_weight": False}, 2),
        ("mean", {"trains_x": False}, 2),
        ("mean", {"is_grad_enabled": False}, 1),
        ("none", {}, 4),
        ("none", {"trains_weight": False}, 3),
        ("none", {"trains_x": False}, 3),
    ],
)
def test_gemms_run_only_for_kept_tokens_and_needed_gradients(kernels, reduction, frozen, gemms):
    launches = launches_of(torch.tensor([5, -100] * 128), reduction, **frozen)
    assert sum(work.flops for work in launches.values()) == gemms * 2 * 128 * 256 * 256
    if reduction == "none" or gemms == 1:
        # Forward stores a maximum, a sum and the target's logit for each kept token.
        assert launches["log_softmax"].stored.total() == 3 * 4 * 128


def test_in_bf16_only_the_gemms_read_the_stored_logits(kernels):
    x, weight = torch.randn(128, 16, dtype=BF16), torch.randn(256, 16, dtype=BF16)
    with counted() as launches:
        fo.linear_cross_entropy(x.requires_grad_(), weight, torch.arange(128))
    (work,) = (each.total for each in launches if each.kernel == "stored_to_grad_kernel")
    assert (work.loaded["values"], work.stored["grad_logits"]) == (0, 128 * 2)


@pytest.mark.parametrize("tokens", [5, 400])
@pytest.mark.parametrize(("trains_weight", "gemms"), [(True, 3), (False, 2)])
def test_torchs_flop_counter_sees_plain_pytorchs_gemms(tokens, trains_weight, gemms):
    x = torch.randn(tokens, 8, requires_grad=True)
    weight = torch.randn(20, 8, requires_grad=trains_weight)
    with FlopCounterMode(display=False) as counter:
        fo.linear_cross_entropy(x, weight, torch.zeros(tokens, dtype=torch.int64)).backward()
    assert counter.get_total_flops() == gemms * 2 * tokens * 8 * 20


def compiled_gemms(arch, dtype):
    from fusedops.devtools.offline import compile_for

    x, weight = (
        torch.empty(4096, 1024, dtype=dtype, device="meta", requires_grad=True) for _ in range(2)
    )
    with compile_for(arch) as binaries:
        targets = x.new_empty(4096, dtype=torch.int64)
        fo.linear_logprobs(x, weight, targets).sum().backward()
        fo.linear_cross_entropy(x, weight, targets).backward()
    gemms = [binary for binary in binaries if binary.name.startswith(("log", "head"))]
    assert len({binary.name for binary in gemms}) == 5
    return gemms


@needs_triton
@pytest.mark.slow
def test_loads_through_pointers_are_pipelined():
    for binary in compiled_gemms("sm_86", BF16):
        assert not [op for op in binary.main_loop if op.startswith(("LDG.", "STS", "LDL"))]


@needs_triton
@pytest.mark.slow
def test_fp32_does_not_spill():
    assert not any(binary.spill_bytes for binary in compiled_gemms("sm_90", torch.float32))


def plain_in_chunks(x, weight, targets, seeds):
    """Each token's loss, x's gradient, and the weight's, which is summed in float64."""
    losses, grad_x, grad_weight = [], [], 0
    for rows, own_targets, own_seeds in zip(
        *(each.split(256) for each in (x, targets, seeds)), strict=True
    ):
        logits = (rows @ weight.T).requires_grad_()
        wide = logits if logits.itemsize > 2 else logits.float()
        losses.append(F.cross_entropy(wide, own_targets, reduction="none"))
        (grad,) = torch.autograd.grad(losses[-1], logits, own_seeds.to(wide.dtype))
        grad_x.append(grad @ weight)
        grad_weight = grad_weight + grad.double().T @ rows.double()
    return torch.cat(losses).detach(), torch.cat(grad_x), grad_weight.to(weight.dtype)


def check_at(tokens, hidden, vocab):
    x, weight = (
        randn(tokens, hidden, dtype=BF16),
        randn(vocab, hidden, dtype=BF16, std=hidden**-0.5),
    )
    targets, seeds = torch.randint(vocab, (tokens,)).to(DEVICE), randn(tokens)
    leaves = [each.detach().requires_grad_() for each in (x, weight)]
    losses = fo.linear_cross_entropy(*leaves, targets, reduction="none")
    ours = losses.detach(), *torch.autograd.grad(losses, leaves, seeds)
    plain = plain_in_chunks(x, weight, targets, seeds)
    exact = plain_in_chunks(x.double(), weight.double(), targets, seeds)
    for *trio, factor in zip(ours, plain, exact, (2, 3, 3), strict=True):
        assert_accurate(*trio, factor)

    seeds = torch.full_like(seeds, 0.37)
    ours = torch.autograd.grad(
        0.37 * fo.linear_cross_entropy(*leaves, targets, reduction="sum"), leaves
    )
    plain = plain_in_chunks(x, weight, targets, seeds)[1:]
    exact = plain_in_chunks(x.double(), weight.double(), targets, seeds)[1:]
    for trio in zip(ours, plain, exact, strict=True):
        assert_accurate(*trio, 3)


@pytest.mark.gpu
@pytest.mark.skipif(bool(simulated_card()), reason="takes hours to simulate")
@pytest.mark.parametrize(("tokens", "hidden"), [(16411, 16), (16411, 2048), (8192, 4096)])
def test_real_widths_and_more_logits_than_32_bits_can_number(tokens, hidden):
    check_at(tokens, hidden, 131101)
