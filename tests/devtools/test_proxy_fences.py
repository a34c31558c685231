"""The fence between cp.async and wgmma. test_machine_code.py checks it in each of our kernels."""

import pytest
import torch
import triton
import triton.language as tl

import fusedops
from fusedops.devtools.inputs import Inputs
from fusedops.devtools.offline import Compiler, compile_for
from fusedops.runtime import launch_cache, proxy_fences
from fusedops.runtime.devices import KNOWN_DEVICES
from fusedops.runtime.launch import launch

STEPS = {
    "wait": "\tcp.async.wait_group \t2;",
    "fence": "\tfence.proxy.async.shared::cta;",
    "maybe-fence": "\t@%p1 fence.proxy.async.shared::cta;",
    "mma": "\twgmma.fence.sync.aligned;",
    "label:": "$L__BB0_1:   // a comment",
    "maybe-jump": "\t@!%p2 bra \t$L__BB0_1;",
    "jump": "\tbra.uni \t$L__BB0_1;",
}


def ptx_of(steps):
    return "\n".join([*map(STEPS.get, steps.split()), "\tret;"])


@pytest.mark.parametrize(
    "steps",  # "+" stands where a fence must be added
    [
        "wait + mma mma",
        "wait + mma wait + mma",
        "wait fence mma",
        "fence wait + mma",
        "wait maybe-fence + mma",
        "mma wait",
        "fence label: + mma wait maybe-jump",
        "wait maybe-jump fence label: + mma",
        "wait maybe-jump + mma label:",
        "wait jump mma label:",
    ],
)
def test_a_fence_is_added_on_each_path_that_lacks_one(steps):
    fenced = proxy_fences.add_proxy_fences(ptx_of(steps.replace("+", "")))
    assert fenced == ptx_of(steps.replace("+", "fence"))


def matmul(a, b, out, K):
    rows = tl.arange(0, 64)
    sums = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 64):
        offsets = rows[:, None] * K + start + rows[None, :]
        sums = tl.dot(tl.load(a + offsets), tl.load(b + offsets).T, sums)
    tl.store(out + rows[:, None] * 64 + rows[None, :], sums)


ARGUMENTS = *torch.empty(3, 64, dtype=torch.bfloat16, device="meta"), 1024


def compiled(**options):
    """From a new `triton.jit`, which as in a new process has only the cache on disk."""
    with compile_for("sm_90") as binaries:
        launch(triton.jit(matmul), (1,), *ARGUMENTS, **options)
    return binaries[0]


def test_a_pipelined_loop_has_one_fence_under_any_triton():
    assert compiled().main_loop["FENCE.VIEW.ASYNC.S"] == 1


def test_an_edited_kernel_compiles_once_and_other_peoples_are_left_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    hits = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit)
    )
    for _ in range(2):
        ours = compiled(rewrite_ptx=(r"\bret;", "exit;")).compiled
        assert "exit;" in ours.asm["ptx"]
    with Compiler(KNOWN_DEVICES["sm_90"]).as_tritons_target():
        theirs = triton.jit(matmul).run(*ARGUMENTS, grid=(1,), warmup=True)
    assert hits == [False, True, False]
    assert "exit;" not in theirs.asm["ptx"]
    assert ("fence.proxy" not in theirs.asm["ptx"]) == proxy_fences.are_left_out()


@pytest.mark.gpu
def test_an_op_under_torch_compile_has_the_fence_too(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs wgmma")
    make, loaded, load = Inputs("cuda"), [], launch_cache._load
    monkeypatch.setattr(launch_cache, "_CACHES", {})
    monkeypatch.setattr(launch_cache, "_load", lambda each: loaded.append(each) or load(each))
    x, weight = make.normal(128, 1024), fusedops.quantize_weight(make.weight(128, 1024))
    y = torch.compile(fusedops.w4a4_linear, fullgraph=True, backend="aot_eager")(x, weight)
    (ptx,) = (each.asm["ptx"] for each in loaded if each.name == "w4a4_gemm_kernel")
    assert "cp.async.wait_group" in ptx
    assert not proxy_fences.unfenced_wgmmas(ptx.split("\n"))
    assert torch.equal(y, fusedops.w4a4_linear(x, weight))
