"""A float gate/up projection fused with its activation, for the engine's decode steps."""

from torch import Tensor

from fusedops.activation.reference import GATES
from fusedops.gemm import reference
from fusedops.gemm.decode_configs import takes_floats
from fusedops.runtime.checks import FLOATS, check_choice, check_dtype, check_shape
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register


def gated_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "silu"
) -> Tensor:
    """Run ``swiglu(F.linear(x, weight, bias))`` in one launch, with tiles for up to 64 tokens.

    Args:
        x: [T, K].
        weight: [2 I, K], the gate's rows and then the up projection's.
        bias: [2 I].
    """
    return _gated_linear(x, weight, bias, activation)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> None:
    check_shape("x", x, T=None, K=None)
    check_dtype("x", x, FLOATS)
    check_shape("weight", weight, N=None, K=x.shape[1])
    check_dtype("weight", weight, (x.dtype,))
    if weight.shape[0] % 2:
        raise ValueError(f"weight has shape {list(weight.shape)}, expected [2 I, K]")
    if bias is not None:
        check_shape("bias", bias, N=weight.shape[0])
        check_dtype("bias", bias, (x.dtype,))
    check_choice("activation", activation, GATES)


_gated_linear = register(
    Op(
        "_gated_linear",
        reference.gated_linear,
        [
            Implementation(
                "fusedops.gemm.kernels.sm80_decode_trials:gated_linear",
                takes_floats,
                is_interpretable=False,
            ),
            Implementation("fusedops.gemm.kernels.float_gated_gemm:gated_linear"),
        ],
        fake=lambda x, weight, bias, activation: x.new_empty(x.shape[0], weight.shape[0] // 2),
        check=_check,
        flops=lambda x, weight, bias, activation: 2 * x.shape[0] * weight.numel(),
    )
)
