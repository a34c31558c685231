"""Quantizes a layer to 4 bits with sample inputs, stores it, and loads it again.

For a whole model, use `fusedops quantize`.
"""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import fusedops

torch.manual_seed(0)
linear = torch.nn.Linear(256, 128).requires_grad_(False)
samples, x = (torch.randn(2, 1024, 256) * torch.randn(256).exp()).unbind()  # with outlying features

nearest = fusedops.nn.W4A4Linear.from_linear(linear)
calibrated = fusedops.nn.W4A4Linear.from_linear(linear, inputs=samples)

with tempfile.TemporaryDirectory() as folder:
    save_file(calibrated.state_dict(), Path(folder, "layer.safetensors"))
    loaded = fusedops.nn.W4A4Linear(256, 128)
    loaded.load_state_dict(load_file(Path(folder, "layer.safetensors")))

errors = [((layer(x) - linear(x)).norm() / linear(x).norm()).item() for layer in (nearest, loaded)]
print(f"error {errors[0]:.3f} -> {errors[1]:.3f} with calibration")
