"""What communicators do between GPUs: links without atomics, a missing peer, and streams."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist

import fusedops as fo
from tests.ranks import run_ranks

pytestmark = pytest.mark.simulator

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs --gpus 2")
SIZES = {"max_tokens": 4, "hidden": 64, "dtype": torch.float32}


def over_pcie(rank, size):
    os.environ["GPUSIM_PCIE"] = "1"
    torch.cuda.set_device(rank)
    comm = fo.Communicator(**SIZES, device="cuda")
    experts = fo.ExpertCommunicator(**SIZES, top_k=1, device="cuda")
    assert not experts.can_fuse
    x, w = torch.ones(4, 64, device="cuda"), torch.ones(1, 64, 64, device="cuda")
    layer = x, w, w[..., :32], x[:, :1], torch.full((4, 1), 1 - rank, device="cuda")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert fo.all_reduce_rms_norm(x, x, x[0], comm)[1].unique().tolist() == [3]
        assert fo.expert_parallel_moe(*layer, experts).unique().tolist() == [32 * 64 * 64]
    assert ["no native atomics" in str(each.message) for each in caught] == [True, True]
    with pytest.raises(ValueError, match="no native atomics"):
        fo.all_reduce_rms_norm(x, x, x[0], comm, algorithm="one_shot")
    with pytest.raises(ValueError, match="no native atomics"):
        fo.expert_parallel_moe(*layer, experts, algorithm="fused")


@needs_two_gpus
def test_without_native_atomics_the_collectives_run():
    run_ranks(over_pcie, 2)


def one_stays_away(rank, size):
    torch.cuda.set_device(rank)
    comm, x = fo.Communicator(**SIZES, device="cuda", timeout=1e-4), torch.ones(4, 64).cuda()
    if rank == 0:
        torch.cuda.set_sync_debug_mode("error")
        y, _ = fo.all_reduce_rms_norm(x, x, x[0], comm, algorithm="one_shot")
        with pytest.raises(RuntimeError, match="rank 1 has stopped"):
            fo.all_reduce_rms_norm(x, x, x[0], comm)
        torch.cuda.set_sync_debug_mode("default")
        assert y.isnan().all()
    dist.barrier()


@needs_two_gpus
def test_after_a_timeout_the_next_call_raises_with_no_sync():
    run_ranks(one_stays_away, 2)


def test_a_call_on_another_stream_waits_for_the_last_one(monkeypatch):
    comm, x, waits = fo.Communicator(**SIZES, device="cuda"), torch.ones(4, 64).cuda(), []
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *pair: waits.append(pair))
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for stream in (first, first, second, second, first):
        with torch.cuda.stream(stream):
            fo.all_reduce_rms_norm(x, x, x[0], comm, algorithm="one_shot")
    assert waits == [(second, first), (first, second)]
