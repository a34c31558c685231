"""Times the main ops beside torch's own, for `fusedops check`. It runs in a process of its own."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.activation.ops import swiglu
from fusedops.attention.ops import packed_attention, paged_attention
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.shapes import LLAMA_3_8B, QWEN3_30B_A3B
from fusedops.devtools.timing import Call, median_seconds
from fusedops.devtools.workloads import with_backward
from fusedops.gemm.ops import quantize_weight, quantized_linear
from fusedops.loss.ops import linear_cross_entropy
from fusedops.moe.ops import fused_moe
from fusedops.norm.ops import rms_norm
from fusedops.runtime.trials import GpuLostError

_TOKENS = 4096
_VOCAB = 32000  # so that torch's logits fit on a small card
_BUSY_SECONDS = 0.01  # for a GEMM that takes microseconds on an idle card

Pair = tuple[Call, Call]


@dataclass(frozen=True)
class Timing:
    case: str
    peer: str
    seconds: float | None = None
    peer_seconds: float | None = None
    detail: str | None = None


def time_beside_torch(
    families: Sequence[str], device: torch.device, timeout: float
) -> list[Timing]:
    command = [sys.executable, "-W", "ignore", "-m", __name__, str(device), *families]
    try:
        process = subprocess.run(command, capture_output=True, timeout=timeout)
        last_words = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        output = process.stdout
        detail = process.returncode and f"exit code {process.returncode}: {last_words}"
    except subprocess.TimeoutExpired as expired:
        output, detail = expired.stdout or b"", f"timed out after {timeout:g} s"
    lines = (line for line in output.splitlines() if line.startswith(b'{"case"'))
    timings = [Timing(**json.loads(line)) for line in lines]
    return [*timings, Timing("the rest", "", detail=detail)] if detail else timings


def _sdpa(q: Tensor, k: Tensor, v: Tensor, batch: int = 1) -> Tensor:
    q, k, v = (x.unflatten(0, (batch, -1)).transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)


def _prefill(bind: Callable[..., Call], make: Inputs) -> Pair:
    qkv = [make.normal(_TOKENS, heads, 128) for heads in (32, 8, 8)]
    ours = partial(packed_attention, cu_seqlens_q=make.boundaries([_TOKENS]), causal=True)
    return bind(ours, *qkv), bind(_sdpa, *qkv)


def _decode(make: Inputs) -> Pair:
    batch = make.paged_batch(LLAMA_3_8B, [1] * 64, [2048] * 64, 16)
    k, v = batch.k_cache.flatten(0, 1), batch.v_cache.flatten(0, 1)
    return partial(paged_attention, *batch, causal=True), partial(_sdpa, batch.q, k, v, 64)


def _experts(make: Inputs) -> Pair:
    model = QWEN3_30B_A3B
    count, hidden, width = model.num_experts, model.hidden, model.intermediate
    x, (weights, ids) = make.normal(_TOKENS, hidden), make.routing(_TOKENS, model)
    gate_up, down = make.weight(count, 2 * width, hidden), make.weight(count, hidden, width)
    experts = make.indices(range(count))

    def theirs() -> Tensor:
        sorted_ids, order = ids.flatten().sort()
        offsets = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
        gate, up = F.grouped_mm(x[order // model.top_k], gate_up.mT, offs=offsets).chunk(2, -1)
        rows = F.grouped_mm(F.silu(gate) * up, down.mT, offs=offsets)[order.argsort()]
        return (weights[:, None].to(x.dtype) @ rows.view(_TOKENS, model.top_k, hidden))[:, 0]

    return partial(fused_moe, x, gate_up, down, weights, ids), theirs


def _linear(tokens: int, make: Inputs) -> Pair:
    x, weight = make.normal(tokens, 4096), make.weight(14336, 4096)
    return partial(quantized_linear, x, quantize_weight(weight)), partial(F.linear, x, weight)


def _loss(make: Inputs) -> Pair:
    leaves = make.normal(_TOKENS, 4096), make.weight(_VOCAB, 4096)
    targets = make.targets(_TOKENS, _VOCAB)
    return (
        with_backward(partial(linear_cross_entropy, targets=targets), *leaves),
        with_backward(lambda x, w: F.cross_entropy(F.linear(x, w).float(), targets), *leaves),
    )


def _norm(make: Inputs) -> Pair:
    x, weight = make.normal(_TOKENS, 4096), make.normal(4096)
    return partial(rms_norm, x, weight), partial(F.rms_norm, x, [4096], weight)


def _swiglu(make: Inputs) -> Pair:
    gate, up = make.normal(2, _TOKENS, 14336)
    return partial(swiglu, gate, up), lambda: F.silu(gate) * up


# The family, the case, what torch runs, and the two calls.
CASES: list[tuple[str, str, str, Callable[[Inputs], Pair]]] = [
    ("attention", "causal prefill, 4,096 tokens", "SDPA", partial(_prefill, partial)),
    ("attention", "the same with backward", "SDPA", partial(_prefill, with_backward)),
    ("attention", "paged decode, 64 x 2,048 keys", "SDPA, not paged", _decode),
    ("moe", "128 experts, 4,096 tokens", "grouped_mm", _experts),
    ("gemm", "W4A4 linear, 1 token", "bf16 linear", partial(_linear, 1)),
    ("gemm", "W4A4 linear, 4,096 tokens", "bf16 linear", partial(_linear, _TOKENS)),
    ("loss", "LM head and loss with backward", "linear, cross_entropy", _loss),
    ("norm", "RMSNorm, 4,096 tokens", "rms_norm", _norm),
    ("activation", "SwiGLU, 4,096 tokens", "silu, mul", _swiglu),
]


def _timings(device: torch.device, families: Sequence[str]) -> Iterator[Timing]:
    small = Inputs(device).normal(64, 64)
    if median_seconds([lambda: small @ small], device) > _BUSY_SECONDS:
        yield Timing("all", "", detail="the GPU is too busy or too slow to time")
        return
    for family, case, peer, prepare in CASES:
        if family in families:
            seconds: list[float | None] = [None, None]
            detail = None
            try:
                for index, call in enumerate(prepare(Inputs(device))):
                    seconds[index] = median_seconds([call], device)
            except GpuLostError as error:  # the other cases would wait for it until the timeout
                yield Timing(case, peer, detail=" ".join(str(error).split()))
                return
            except Exception as error:  # torch may lack the op for this card, or the memory
                detail = " ".join(str(error).split())[:200]
            yield Timing(case, peer, seconds[0], seconds[1], detail)


if __name__ == "__main__":
    with torch.cuda.device(sys.argv[1]):
        for timing in _timings(torch.device(sys.argv[1]), sys.argv[2:]):
            print(json.dumps(asdict(timing)), flush=True)
