"""A patched model whose batch is split between ranks gives the whole batch's loss and gradients."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import fusedops
from fusedops.integrations.transformers import split_batch
from tests.integrations.pairs import CLOSE, pair, tiny
from tests.integrations.tiny_families import ALL_FAMILIES, tiny_model
from tests.ranks import run_ranks


def packed_batch(lengths=(3, 17, 2, 1)):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    ids = torch.randint(3, 100, positions.shape)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


def padded_batch():
    mask, ids = torch.arange(14) < torch.tensor([[14], [5]]), torch.randint(3, 100, (2, 14))
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}


def loss_curve(model, batch, is_split):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(2):
        loss = model(**(split_batch(model, batch) if is_split else batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    losses = torch.stack(losses)
    if is_split:
        dist.all_reduce(losses)
        losses /= dist.get_world_size()
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return losses, weights


def with_fsdp(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def check_training(rank, size):
    keeping = {"use_reentrant": False, "context_fn": fusedops.keep_attention}
    for family, batch, wrap, checkpointing, loss in (
        ("llama", packed_batch(), with_fsdp, keeping, True),
        ("gemma2", padded_batch(), DistributedDataParallel, {"use_reentrant": True}, False),
        ("gpt_oss", packed_batch([19]), with_fsdp, None, True),
    ):
        patched, stock = (model.cpu().train() for model in pair(family, loss=loss))
        if checkpointing:
            patched.gradient_checkpointing_enable(checkpointing)
        ours = loss_curve(wrap(patched), batch, is_split=True)
        torch.testing.assert_close(ours, loss_curve(stock, batch, is_split=False), **CLOSE)

    # FSDP casts float inputs, and this count of labels is too large for fp16.
    patched, stock = (model.cpu() for model in pair("llama", loss=True, num_hidden_layers=1))
    with_fsdp(patched, mp_policy=MixedPrecisionPolicy(torch.float16))
    batch["num_items_in_batch"] = torch.tensor(300_000)
    dist.all_reduce(loss := patched(**split_batch(patched, batch)).loss.detach())
    torch.testing.assert_close(loss / size, stock(**batch).loss, rtol=2**-10, atol=0)

    batch["input_ids"][0, 0] = rank
    with pytest.raises(ValueError, match="ranks 0 and 1 differ in the batch's input_ids"):
        split_batch(patched, batch)


def test_training_under_fsdp_ddp_and_checkpointing():
    run_ranks(check_training, 3, backend="reference")


def check_families(rank, size, families):
    """Return the families that can be split. The others must raise."""
    split = []
    for family in families:
        torch.manual_seed(0)
        model, batch = tiny_model(family), packed_batch((3, 11, 2))
        fusedops.patch(model)
        try:
            with torch.no_grad():
                own = model(**split_batch(model, batch))
        except (NotImplementedError, ValueError):
            continue
        with torch.no_grad():
            whole = model(**batch)
        dist.all_reduce(own.loss)
        expected = whole.logits.chunk(size, 1)[rank], whole.loss
        torch.testing.assert_close((own.logits, own.loss / size), expected, **CLOSE, msg=family)
        split.append(family)
    return split


@pytest.mark.slow
def test_every_family_is_right_or_raises():
    split, _ = run_ranks(check_families, 2, ALL_FAMILIES, backend="reference")
    assert {"llama", "qwen3_moe", "gemma3_text", "deepseek_v3", "gpt2", "phi3"} <= set(split)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("qwen3_next", {}, "carry state along the tokens"),
        ("llama4_text", {}, "counts tokens from the start of the row"),
        (
            "llama",
            {
                "max_position_embeddings": 8,
                "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
            },
            "RoPE depends on the batch's largest position",
        ),
    ],
)
def test_a_model_that_cant_be_split_raises(family, settings, reason):
    fusedops.patch(model := tiny_model(family, **settings))
    with pytest.raises(NotImplementedError, match=reason):
        split_batch(model, packed_batch())


def test_bad_input():
    stock, batch = tiny("llama").cpu(), packed_batch()
    fusedops.patch(model := copy.deepcopy(stock))
    with pytest.raises(ValueError, match=r"whose attention fusedops\.patch has replaced"):
        split_batch(stock, batch)
    with pytest.raises(NotImplementedError, match="can't split pixel_values"):
        split_batch(model, batch | {"pixel_values": torch.zeros(1)})
    with pytest.raises(ValueError, match=r"labels has shape \[1, 2\], expected \[1, 23\]"):
        split_batch(model, batch | {"labels": batch["labels"][:, :2]})

    def drop_offsets(module, args, kwargs):
        return args, kwargs | {"cu_seq_lens_q": None}

    model.model.layers[1].register_forward_pre_hook(drop_offsets, with_kwargs=True)
    with pytest.raises(NotImplementedError, match="don't pass cu_seq_lens_q on"):
        model(**split_batch(model, batch))
