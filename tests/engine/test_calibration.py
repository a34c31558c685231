"""The two steps that `fusedops quantize` takes before it rounds a weight."""

import pytest
import torch

from fusedops.engine.corpus import batch_of
from fusedops.engine.loading.opened import OpenedModel
from fusedops.engine.model.decoder import Decoder
from fusedops.engine.quantizing.correction import correction
from fusedops.engine.quantizing.folding import fold_smoothing
from fusedops.engine.running.kv_cache import allocate_cache
from fusedops.engine.scheduling.layout import group_layers
from tests.engine.tiny import save_tiny


@pytest.mark.parametrize("max_eigh_size", [128, 0], ids=["eigh", "cholesky"])
def test_the_correction_fits_the_signal_and_little_of_the_noise(monkeypatch, max_eigh_size):
    monkeypatch.setattr("fusedops.engine.quantizing.correction._MAX_EIGH_SIZE", max_eigh_size)
    x, signal, noise = torch.randn(2048, 128), torch.randn(64, 128), torch.randn(2048, 64)
    x, weights = (x + x.roll(1, 1) / 3) * (1 + torch.rand(128)), torch.ones(2048)
    assert (correction(x, x @ signal.T, weights) - signal).norm() < 0.3 * signal.norm()
    assert correction(x, noise, weights).norm() < 0.1 * torch.linalg.lstsq(x, noise).solution.norm()
    assert not correction(0 * x, noise, weights).any()


@pytest.mark.parametrize(
    "family", ["llama", "mixtral", "gemma3_text", "olmo2", "glm4_moe", "qwen3_next"]
)
def test_folding_changes_the_weights_and_not_the_logits(tmp_path, family):
    save_tiny(tmp_path, family)
    opened, batch = OpenedModel(tmp_path), batch_of([[5, 9, 30, 2]], torch.device("cpu"))
    loader = opened.loader(torch.float32, torch.device("cpu"))
    loader.repacks = False
    model = Decoder(opened.config, loader)
    cache = allocate_cache(
        model, group_layers([None] * len(model.paged_blocks), 4), 1, torch.float32
    )
    before, layer = model([batch], cache), model.layers[0]
    sizes = {"qkv": 64, "o": layer.self_attn.spec.row_parallel_k, "mlp": 64, "down": 48}
    weight = layer.self_attn.o_proj.weight.clone()
    fold_smoothing(
        layer, {name: torch.randn(9, k) * torch.randn(k).exp() for name, k in sizes.items()}
    )
    assert not torch.allclose(layer.self_attn.o_proj.weight, weight, atol=0.01)
    torch.testing.assert_close(model([batch], cache), before, rtol=0, atol=1e-4)
