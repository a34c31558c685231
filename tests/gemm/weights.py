"""Random weights in every format, each beside the float64 matrix that its format defines."""

import torch

from fusedops import quantize_weight
from fusedops.gemm.ops import fp8_weight, mxfp4_weight, nvfp4_weight, uint4_weight
from tests.support import DEVICE

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def _bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def _spread(per_group, size, k):
    return per_group.double().repeat_interleave(size, -1)[..., :k]


def uint4(*shape, group_size=128, dtype=torch.float16, act_order=False):
    *rows, k = shape
    size = group_size or k
    codes, zeros = _bytes(0, 16, *shape), _bytes(0, 17, *rows, -(-k // size))
    scales = (torch.randn(zeros.shape) * 0.01).to(dtype)
    g_idx = (torch.arange(k) // size).expand(*rows[:-1], k)
    if act_order:
        g_idx = g_idx.gather(-1, torch.rand(g_idx.shape).argsort(-1))
    index = g_idx.unsqueeze(-2).expand(shape)
    exact = (codes.double() - zeros.gather(-1, index)) * scales.gather(-1, index)
    return uint4_weight(codes, scales, zeros, group_size=group_size, g_idx=g_idx), exact


def nvfp4(*shape, input_scale=None):
    *rows, k = shape
    codes = _bytes(0, 16, *shape)
    scales = _bytes(0, 127, *rows, -(-k // 16)).view(torch.float8_e4m3fn)
    global_scale = (torch.rand(*rows[:-1], 1) + 1) * 1e-4
    exact = E2M1[codes.long()] * _spread(scales.float() * global_scale[..., None], 16, k)
    input_scale = input_scale and torch.tensor(input_scale)
    return nvfp4_weight(codes, scales, global_scale, input_scale=input_scale), exact


def mxfp4(*shape):
    *rows, k = shape
    codes, scales = _bytes(0, 16, *shape), _bytes(114, 123, *rows, -(-k // 32))
    exact = E2M1[codes.long()] * _spread(2 ** (scales.double() - 127), 32, k)
    return mxfp4_weight(codes, scales), exact


def fp8(*shape, block=None, input_scale=None):
    *experts, n, k = shape
    values = (_bytes(0, 127, *shape) | _bytes(0, 2, *shape) << 7).view(torch.float8_e4m3fn)
    rows, columns = block or (1, k)
    scales = (torch.rand(*experts, -(-n // rows), -(-k // columns)) + 0.1) * 1e-3
    exact = values.double() * _spread(_spread(scales.mT, rows, n).mT, columns, k)
    input_scale = input_scale and torch.tensor(input_scale)
    scales = scales if block else scales[..., 0]
    return fp8_weight(values, scales, block=block, input_scale=input_scale), exact


def int4(*shape, smoothed=False, **options):
    inputs = torch.randn(8, shape[-1]) * torch.randn(shape[-1]).exp() if smoothed else None
    weight = quantize_weight(torch.randn(shape) * 0.05, inputs=inputs, **options)
    return weight, weight.dequantize().double()


KINDS = {
    "uint4": (uint4, {}),
    "uint4-g32-bf16": (uint4, {"group_size": 32, "dtype": torch.bfloat16}),
    "uint4-g64-fp32": (uint4, {"group_size": 64, "dtype": torch.float32}),
    "uint4-g16": (uint4, {"group_size": 16}),
    "uint4-g256": (uint4, {"group_size": 256}),
    "uint4-channel": (uint4, {"group_size": None}),
    "uint4-act-order": (uint4, {"group_size": 64, "act_order": True}),
    "nvfp4": (nvfp4, {}),
    "nvfp4-calibrated": (nvfp4, {"input_scale": 2e-3}),
    "mxfp4": (mxfp4, {}),
    "fp8-block": (fp8, {"block": (128, 128)}),
    "fp8-g32": (fp8, {"block": (16, 32)}),
    "fp8-channel": (fp8, {}),
    "fp8-calibrated": (fp8, {"input_scale": 1e-2}),
    "int4": (int4, {"smoothed": True}),
    "int4-g32": (int4, {"group_size": 32}),
    "int4-float": (int4, {"group_size": 128, "scales": "float"}),
    "int4-float-g32": (int4, {"group_size": 32, "scales": "float"}),
    "int4-channel": (int4, {"group_size": None, "rotate": False}),
}
FROM_CHECKPOINTS = [kind for kind in KINDS if not kind.startswith("int4")]
MAIN_KINDS = ["uint4", "uint4-act-order", "nvfp4", "mxfp4", "fp8-block", "int4"]


def random_weight(kind, *shape, device=DEVICE):
    make, options = KINDS[kind]
    weight, exact = make(*shape, **options)
    return weight.to(device), exact.to(device)
