"""State dicts, shards and `W4A4Linear`."""

import copy
import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fusedops import Int4Weight, quantize_weight, quantized_linear, w4a4_linear
from fusedops.nn import QuantizedLinear, W4A4Linear
from tests.support import DEVICE, randn

FORMAT_NAMES = ("int4", "uint4", "nvfp4", "mxfp4", "fp8")
FORMS = {
    "default": lambda: quantize_weight(randn(6, 256)),
    "odd": lambda: quantize_weight(randn(6, 77), group_size=32),
    "channel": lambda: quantize_weight(randn(6, 256), group_size=None),
    "smoothed-float-experts": lambda: quantize_weight(
        randn(2, 6, 256), scales="float", inputs=randn(9, 256)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_state_dict_round_trips(form):
    weight = FORMS[form]()
    loaded = Int4Weight.from_state_dict(weight.state_dict() | {})
    assert torch.equal(loaded.dequantize(), weight.dequantize())
    assert repr(loaded) == repr(weight)


def test_version_1_means_what_it_says():
    """Users keep tensors like these. Every later release must read them the same."""
    state = {
        "layout": torch.tensor([1, 4, 32, 2]),
        "codes": torch.tensor([[0x9B, 0x0F]], dtype=torch.uint8),  # 3, 1, 7, -8
        "group_scales": torch.tensor([[5]], dtype=torch.uint8),
        "row_scales": torch.tensor([2.0**0.5]),
        "smoothing": torch.tensor([1.0, 1, 1, 2]),
    }
    expected = 5 * torch.tensor([[3.0 + 1, 3 - 1, 7 - 8, 2 * (7 + 8)]])
    torch.testing.assert_close(Int4Weight.from_state_dict(state).dequantize(), expected)
    layer, rest = W4A4Linear(4, 1), {"act_bits": torch.tensor(8), "bias": torch.tensor([0.5])}
    layer.load_state_dict({f"weight.{key}": tensor for key, tensor in state.items()} | rest)
    torch.testing.assert_close(layer.weight.dequantize(), expected)
    assert (layer.act_bits, layer.bias.item()) == (8, 0.5)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (
            "layout",
            torch.tensor([3, 256, 64, 64, 0]),
            "layout has format version 3, expected 1 or 2",
        ),
        ("layout", torch.tensor([2, 256, 64, 64, 5]), "layout has act_bits 5"),
        ("layout", torch.tensor([1, 256, 48, 16]), "layout has group size 48"),
        (
            "layout",
            torch.tensor([1, 256, 32, 32]),
            r"group_scales has shape \[6, 4\], expected \[6, 8\]",
        ),
        ("layout", torch.tensor([1, 256, 64, 3]), "layout has a bad Hadamard block"),
        ("codes", torch.zeros(6, 64, dtype=torch.uint8), r"codes has shape \[6, 64\]"),
        ("codes", None, "codes is missing"),
        ("smoothing", None, "smoothing is missing"),
        ("row_scales", torch.ones(6).half(), "row_scales has dtype torch.float16"),
        ("row_scales", torch.full((6,), torch.nan), "row_scales holds an infinity or a NaN"),
        ("group_scales", torch.full((6, 4), 17, dtype=torch.uint8), "outside 1 to 16"),
    ],
)
def test_a_faulty_tensor_is_named(key, value, message):
    state = FORMS["default"]().state_dict() | {key: value}
    with pytest.raises(ValueError, match=message):
        Int4Weight.from_state_dict({k: v for k, v in state.items() if v is not None})


@pytest.mark.parametrize("form", ["default", "channel", "smoothed-float-experts"])
def test_shards_are_slices(form):
    weight = FORMS[form]()
    for dim in range(-len(weight.shape), 0):
        shards = [weight.shard(dim, rank, 2).dequantize() for rank in range(2)]
        assert torch.equal(torch.cat(shards, dim), weight.dequantize())
    with pytest.raises(ValueError, match="doesn't cut 256 into multiples of"):
        weight.shard(-1, 0, 8)


def test_the_module_round_trips_and_survives_casts(backend):
    linear, x = torch.nn.Linear(128, 24, device=DEVICE), randn(5, 128)
    layer = W4A4Linear.from_linear(linear, act_bits=8, scales="float", inputs=randn(200, 128))
    torch.testing.assert_close(layer(x), linear(x), rtol=0, atol=0.3)
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(layer).state_dict(), file)
    file.seek(0)
    fresh = torch.nn.Sequential(W4A4Linear(128, 24, device=DEVICE))
    assert not fresh(x).any()
    assert fresh[0].state_dict().keys() == layer.state_dict().keys()  # for loaders that fill it
    fresh.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(fresh(x), layer(x))
    assert torch.equal(fresh.type(torch.float32)(x), layer(x))
    assert torch.equal(fresh.bfloat16()[0].weight.dequantize(), layer.weight.dequantize())
    assert fresh(x.bfloat16()).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match=r"weight has shape \[24, 128\], expected \[8, 128\]"):
        W4A4Linear(128, 8, bias=False).load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*weight\.codes"):
        layer.load_state_dict({"bias": linear.bias})


@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_a_module_takes_any_formats_state_dict(format):
    weight, bias, x = quantize_weight(randn(8, 96), format=format), randn(8), randn(3, 96)
    layer = QuantizedLinear(weight, bias).requires_grad_(True)
    assert torch.equal(layer(x), quantized_linear(x, weight, bias))
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["bias"]
    layer.act_bits = 16
    for fresh in (W4A4Linear(96, 8, device=DEVICE), W4A4Linear(96, 8, device="meta")):
        fresh.load_state_dict(copy.deepcopy(layer).state_dict(), assign=fresh.bias.is_meta)
        assert torch.equal(fresh(x), quantized_linear(x, weight, bias, act_bits=16))


def test_version_2_of_a_modules_state_means_what_it_did():
    """It holds each format's memory layout. Never regenerate it: see gemm/formats/frozen.py."""
    stored = load_file(Path(__file__).with_name("layers_v2.safetensors"))
    meanings = {key.partition(".")[0]: stored.pop(key) for key in [*stored] if "meaning" in key}
    layers = torch.nn.ModuleDict({name: W4A4Linear(320, 2, bias=False) for name in meanings})
    layers.load_state_dict(stored)
    torch.testing.assert_close(
        {name: layers[name].weight.dequantize() for name in layers}, meanings
    )
    assert {layer.weight.format for layer in layers.values()} == {*FORMAT_NAMES}


def test_a_faulty_module_state_is_named_and_changes_nothing():
    layer, x = W4A4Linear.from_linear(torch.nn.Linear(64, 8, False, DEVICE)), randn(3, 64)
    state, before = (
        QuantizedLinear(quantize_weight(randn(8, 64), format="fp8")).state_dict(),
        layer(x),
    )
    codes, layout = state["packed_weight.codes"], state["packed_weight.layout"]
    later = bytes(layout.tolist()).replace(b'"version": 2', b'"version": 3')
    for key, faulty, message in (
        ("codes", codes[1:], "codes has shape"),
        ("codes", codes.float(), "codes has dtype torch.float32"),
        ("layout", layout[:40], "layout doesn't describe a quantized weight"),
        ("layout", torch.tensor([*later], dtype=torch.uint8), "layout has format version 3"),
    ):
        with pytest.raises(RuntimeError, match=f"packed_weight.{message}"):
            layer.load_state_dict(state | {f"packed_weight.{key}": faulty})
        assert torch.equal(layer(x), before)


def test_the_module_compiles_whole():
    layer, x = W4A4Linear.from_linear(torch.nn.Linear(64, 8, device=DEVICE)), randn(3, 64)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), w4a4_linear(x, layer.weight, layer.bias))


def test_lora_trains_through_a_quantized_layer():
    frozen = W4A4Linear.from_linear(torch.nn.Linear(64, 64, bias=False, device=DEVICE), act_bits=8)
    down, up = (
        randn(64, 4, std=0.1).requires_grad_(),
        torch.zeros(4, 64, device=DEVICE, requires_grad=True),
    )
    x = randn(128, 64)
    target = frozen(x + x @ randn(64, 4, std=0.3) @ randn(4, 64, std=0.3))
    optimizer, losses = torch.optim.Adam([down, up], lr=0.03), []
    for _ in range(80):
        optimizer.zero_grad()
        losses.append((frozen(x + x @ down @ up) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.05 * losses[0]
