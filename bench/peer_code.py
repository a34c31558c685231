"""Compiles inductor's FlexAttention and Liger's MoE kernels for sm_90 with no GPU, to count their
main loops as ours are counted. Both are led through private names, so this follows the pinned
torch and liger-kernel 0.8.7.
"""

import contextlib
import importlib
import inspect
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import Autotuner, JITFunction

from bench.report import markdown_table
from fusedops.devtools.binary import TENSOR_CORE, Binary, Loop
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import Compiler, compile_for
from fusedops.devtools.shapes import LLAMA_3_8B, QWEN3_30B_A3B
from fusedops.devtools.workloads import select_workloads
from fusedops.runtime.devices import KNOWN_DEVICES

_H100 = KNOWN_DEVICES["sm_90"]
_OUR_WORKLOADS = (
    "packed_attention/llama-3-8b/train",
    "packed_attention/llama-3-8b/train-deterministic",
    "fused_moe/qwen3-30b-a3b/8192-tokens-train",
)
# Ours, and Liger's for the same GEMM.
_LIGER_KERNELS = {
    "_fused_up_proj_swiglu_kernel": "gate_up",
    "_fused_down_proj_kernel": "grouped_gemm",
    "_moe_bwd_dX_expanded_kernel": "grouped_gemm",
    "_moe_bwd_down_proj_kernel": "activation_grad",
    "_moe_bwd_dW1_kernel": "weight_grad",
    "_moe_bwd_dW2_kernel": "weight_grad",
}


def per_tensor_instruction(loop: Loop) -> float:
    tensor_instructions = sum(n for opcode, n in loop.items() if opcode.startswith(TENSOR_CORE))
    return round(loop.total() / tensor_instructions, 1)


def per_mma_tile(loop: Loop) -> float:
    """Unlike the figure for each instruction, it doesn't favour small instructions."""
    return round(loop.total() / loop.mma_tiles, 1)


def peer_name(binary: Binary) -> str:
    """Our kernels for the same GEMMs have the same peer, with TMA or without."""
    return binary.name.replace("_tma_", "_")


def peer_loops() -> list[dict[str, Any]]:
    """For each kernel, the most that our main loop takes and the least that a peer's does."""
    loops: dict[tuple[str, str], list[Loop]] = {}
    for peer, each in (("FlexAttention", _flex_loops()), ("Liger", _liger_loops())):
        for kernel, loop in each:
            loops.setdefault((f"{kernel}_kernel", peer), []).append(loop)
    ours = _our_loops()
    return [
        {
            "kernel": kernel,
            "our_per_instruction": max(per_tensor_instruction(loop) for loop in ours[kernel]),
            "our_per_mma_tile": max(per_mma_tile(loop) for loop in ours[kernel]),
            "peer": peer,
            "per_instruction": min(per_tensor_instruction(loop) for loop in its_loops),
            "per_mma_tile": min(per_mma_tile(loop) for loop in its_loops),
        }
        for (kernel, peer), its_loops in loops.items()
    ]


def _our_loops() -> dict[str, list[Loop]]:
    with compile_for(_H100) as binaries:
        for workload in select_workloads(None, None):
            if workload.name in _OUR_WORKLOADS:
                workload.prepare(Inputs("meta"))()
    names = set(map(peer_name, binaries))
    return {name: [b.main_loop for b in binaries if peer_name(b) == name] for name in names}


def _flex_loops() -> Iterator[tuple[str, Loop]]:
    """Causal, with inductor's defaults for an H100."""
    from torch._inductor.codecache import PyCodeCache

    for name, source in _flex_sources():
        kernel = getattr(PyCodeCache.load(source), name)
        meta, (config,) = kernel.triton_meta, kernel.configs
        compiled = triton.compile(
            ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0]),
            GPUTarget("cuda", 90, 32),
            {"num_warps": config.num_warps, "num_stages": config.num_stages},
        )
        loops = Binary(_H100, compiled, 0, None).tensor_loops
        if "backward" not in name:
            yield from (("attention", loop) for loop in loops)
            continue
        # One kernel has both gradients: the queries' takes three GEMMs, and the keys' four.
        fewest = min(loop.mma_tiles for loop in loops)
        for loop in loops:
            yield f"attention_{'query' if loop.mma_tiles == fewest else 'key'}_grad", loop


def _flex_sources() -> list[tuple[str, str]]:
    from torch._inductor import choices, config, lowering
    from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic
    from torch.nn.attention import flex_attention as front

    # Inductor's lowering again, without the branch that sends CPU tensors to C++.
    module = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    del lowering.lowerings[torch.ops.higher_order.flex_attention]
    source = inspect.getsource(inspect.unwrap(module.flex_attention))
    exec(source.replace('== "cpu"', '== "none"'), vars(module))

    sources = []

    def keep(_: Any, name: str, source: str, device_str: str = "") -> Any:
        sources.append((name, source))
        return mock.Mock()

    model, tokens = LLAMA_3_8B, 4096
    q, k, v = (
        torch.empty(1, heads, tokens, model.head_dim, dtype=torch.bfloat16, requires_grad=True)
        for heads in (model.q_heads, model.kv_heads, model.kv_heads)
    )
    mask = front.create_block_mask(lambda b, h, i, j: i >= j, None, None, tokens, tokens, "cpu")
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=cache),
        mock.patch.object(front, "_validate_device"),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value=""),
        mock.patch("torch._inductor.async_compile.AsyncCompile.triton", keep),
        mock.patch.object(
            choices.InductorChoices, "get_config_heuristics", return_value=CUDAConfigHeuristic()
        ),
        config.patch(cpu_backend="triton", compile_threads=1),
    ):
        out = torch.compile(front.flex_attention, dynamic=False)(
            q, k, v, block_mask=mask, enable_gqa=True
        )
        out.sum().backward()
    return [(name, source) for name, source in sources if name.startswith("triton_tem")]


def _liger_loops() -> Iterator[tuple[str, Loop]]:
    """Under each of its autotuner's tile sizes, at two or three stages."""
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    model, tokens, calls = QWEN3_30B_A3B, 8192, []
    shapes = [
        (tokens, model.hidden),
        (model.num_experts, 2 * model.intermediate, model.hidden),
        (model.num_experts, model.hidden, model.intermediate),
    ]
    floats = [torch.empty(s, dtype=torch.bfloat16, requires_grad=True) for s in shapes]
    ids = torch.zeros(tokens, model.top_k, dtype=torch.int32)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(JITFunction, "run"))
        stack.enter_context(
            mock.patch.object(Autotuner, "run", lambda *a, **k: calls.append((a, k)))
        )
        stack.enter_context(mock.patch.object(torch.Tensor, "item", return_value=1024))
        y = LigerFusedMoEFunction.apply(*floats, ids, ids.bfloat16().requires_grad_())
        y.backward(y.detach())
    for (tuner, *args), options in calls:
        options = {key: value for key, value in options.items() if key not in ("grid", "warmup")}
        for config in tuner.configs if tuner.fn.__name__ in _LIGER_KERNELS else ():
            if config.num_stages == min(3, max(each.num_stages for each in tuner.configs)):
                compiler = Compiler(_H100)
                compiler.take(tuner.fn, (1,), tuple(args), options | config.all_kwargs())
                for loop in compiler.binaries[0].tensor_loops:
                    yield _LIGER_KERNELS[tuner.fn.__name__], loop


if __name__ == "__main__":
    rows = peer_loops()
    print(markdown_table(list(rows[0]), ([*row.values()] for row in rows)))
