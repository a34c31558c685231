"""The CPU's packed linear layer."""

import pytest
import torch
import torch.nn.functional as F

from fusedops.engine.model import linear
from fusedops.runtime.compat import onednn_linear, onednn_supports


@pytest.mark.skipif(not onednn_supports(torch.float32), reason="needs oneDNN")
def test_onednn_meets_few_shapes_however_the_batches_vary(monkeypatch):
    sizes = set()

    def recording(x, packed, bias):
        sizes.add(len(x))
        return onednn_linear(x, packed, bias)

    monkeypatch.setattr(linear, "onednn_linear", recording)
    weight, bias, x = (torch.randint(-4, 5, s).float() for s in [(8, 16), (8,), (1100, 16)])
    layer = linear.OneDnnLinear(weight, bias)
    for rows in range(len(x)):
        assert torch.equal(layer(x[:rows]), F.linear(x[:rows], weight, bias))
    assert len(sizes - {0}) == 32
