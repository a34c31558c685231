"""Fused Triton kernels for language models.

The names in `__all__` are the public interface.
"""

from fusedops import integrations, nn
from fusedops.activation.ops import swiglu
from fusedops.attention.checkpointing import attention_ops, keep_attention
from fusedops.attention.ops import (
    AttentionPlan,
    append_kv,
    merge_attention,
    mla_attention,
    packed_attention,
    paged_attention,
    plan_attention,
    rope,
)
from fusedops.checkpoints.schemes import load_quantized_weight
from fusedops.comm.context_parallel.ops import context_parallel_attention
from fusedops.comm.ops import Communicator, all_reduce_rms_norm, copy_to_ranks
from fusedops.dora.ops import dora_compose, dora_norm
from fusedops.engine.llm import LLM
from fusedops.engine.outputs import CompletionOutput, Logprob, RequestOutput
from fusedops.engine.params import SamplingParams
from fusedops.gemm.ops import (
    Int4Weight,
    QuantizedActivation,
    QuantizedWeight,
    quantize_activation,
    quantize_weight,
    quantized_linear,
    w4a4_linear,
)
from fusedops.integrations.transformers import patch, unpatch
from fusedops.loss.ops import linear_cross_entropy, linear_logprobs
from fusedops.moe.ops import ExpertCommunicator, expert_parallel_moe, fused_moe, grouped_gemm, route
from fusedops.norm.ops import add_rms_norm, rms_norm
from fusedops.recurrent.ops import (
    causal_conv1d,
    causal_conv1d_decode,
    gated_delta_rule,
    gated_delta_rule_decode,
    gated_rms_norm,
)
from fusedops.runtime.backends import backend

__version__ = "0.2.0"

__all__ = [
    "LLM",
    "AttentionPlan",
    "Communicator",
    "CompletionOutput",
    "ExpertCommunicator",
    "Int4Weight",
    "Logprob",
    "QuantizedActivation",
    "QuantizedWeight",
    "RequestOutput",
    "SamplingParams",
    "add_rms_norm",
    "all_reduce_rms_norm",
    "append_kv",
    "attention_ops",
    "backend",
    "causal_conv1d",
    "causal_conv1d_decode",
    "context_parallel_attention",
    "copy_to_ranks",
    "dora_compose",
    "dora_norm",
    "expert_parallel_moe",
    "fused_moe",
    "gated_delta_rule",
    "gated_delta_rule_decode",
    "gated_rms_norm",
    "grouped_gemm",
    "integrations",
    "keep_attention",
    "linear_cross_entropy",
    "linear_logprobs",
    "load_quantized_weight",
    "merge_attention",
    "mla_attention",
    "nn",
    "packed_attention",
    "paged_attention",
    "patch",
    "plan_attention",
    "quantize_activation",
    "quantize_weight",
    "quantized_linear",
    "rms_norm",
    "rope",
    "route",
    "swiglu",
    "unpatch",
    "w4a4_linear",
]
