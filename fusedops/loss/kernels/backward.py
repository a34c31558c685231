"""Backward for per-token results, which walks the vocabulary a strip at a time.

A strip's weight gradient is one finished GEMM, so only x's gradient is summed across strips, and
nothing needs atomics.
"""

from torch import Tensor

from fusedops.loss.call import HeadGrads, LossCall, Needs, Stats, empty_grad
from fusedops.loss.configs import strip_width
from fusedops.loss.kernels.coefficients import coefficients_of
from fusedops.loss.kernels.input_grad import add_input_grad, empty_sums, unpack_input_grad
from fusedops.loss.kernels.logits_grad import logits_grad
from fusedops.loss.kernels.packing import pack
from fusedops.loss.kernels.weight_grad import bias_grad, weight_grad


def linear_log_softmax_backward(
    x: Tensor, weight: Tensor, call: LossCall, stats: Stats, grads: Stats, needs: Needs
) -> HeadGrads:
    (vocab_size, hidden), packed = weight.shape, pack(x, len(weight), call)
    coefficients = coefficients_of(packed, vocab_size, call, stats, grads)
    num_kept, token_of_row, bound = packed.num_kept, packed.token_of_row, coefficients.bound
    grad_weight = empty_grad(weight, needs.needs_weight, x)
    grad_bias = empty_grad(call.bias, needs.needs_bias, x)
    width = strip_width(vocab_size, hidden)
    sums = empty_sums(packed, weight, width) if needs.needs_x else None
    grad_logits = x.new_empty(len(packed.x), width)

    for start in range(0, vocab_size, width):
        strip = slice(start, start + width)
        # The last strip is narrower.
        grad_logits = grad_logits[:, : strip_width(vocab_size - start, hidden)]
        logits_grad(packed, weight, call, coefficients, strip, grad_logits)
        if sums is not None:
            add_input_grad(grad_logits, weight, strip, num_kept, sums)
        if needs.needs_weight:
            weight_grad(grad_logits, packed.x, num_kept, grad_weight[strip], bound=bound)
        if needs.needs_bias:
            bias_grad(grad_logits, num_kept, grad_bias[strip], bound=bound)

    del grad_logits, packed  # so that x's gradient can take their memory
    grad_x = empty_grad(x, needs.needs_x, x)
    if sums is not None:
        unpack_input_grad(sums, token_of_row, num_kept, grad_x, bound=bound)
    return HeadGrads(grad_x, grad_weight, grad_bias)
