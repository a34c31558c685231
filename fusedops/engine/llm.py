"""`LLM`, the engine's public interface."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch

from fusedops.engine.assembly import Options, build_engine
from fusedops.engine.core import CLOSED, Engine, despite_interrupt
from fusedops.engine.generation import (
    ParamsOrDefaults,
    Request,
    describe_failures,
    open_requests,
    open_stream,
    results_in_order,
)
from fusedops.engine.model.updating import NamedTensors
from fusedops.engine.outputs import RequestOutput, snapshot
from fusedops.engine.params import SamplingParams
from fusedops.engine.requests.chat import (
    ChatOptions,
    Conversation,
    as_conversations,
    chat_prompt,
)
from fusedops.engine.requests.limits import bounded_list
from fusedops.engine.requests.prompts import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Params = SamplingParams | Sequence[SamplingParams] | None
Prompts = str | Mapping[str, Any] | Sequence[Prompt]


class LLM:
    """Generates text, with continuous batching over a paged KV cache.

    It runs Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, GraniteMoE, Gemma 3 (text), Phi-3,
    OLMo 2, SmolLM3, GPT-OSS, DeepSeek-V3 and GLM-4-MoE.

    Args:
        model: a Hub name, or a folder with config.json and safetensors weights. Without a
            tokenizer it works on token ids.
        dtype: ``"bfloat16"``, ``"float16"``, ``"float32"``, or ``"auto"``: the checkpoint's on a
            GPU, and the fastest on CPU.
        device: ``"auto"`` takes a GPU if there is one.
        quantization: ``"w4a4"``, ``"w4a8"`` or ``"w4a16"`` rounds float weights to 4 bits as they
            load. A quantized checkpoint needs none; given one, it sets the activations' bits.
        kv_cache_dtype: ``"fp8"`` (e4m3) or ``"fp8_e5m2"`` halves a 16-bit KV cache.
        tensor_parallel_size: ranks to share the model. Each runs the same script, under torchrun.
        overlap_min_tokens: between ranks, split a step of at least this many tokens into two
            micro-batches, to overlap communication with compute. TokenWeave starts at 1,024.
        max_model_len: the most tokens in a prompt and its completion; the model's by default.
        page_size: tokens in a page of the KV cache.
        num_pages: the KV cache's size, in pages for every layer; by default what fits in memory.
        max_num_seqs: the most sequences in a step.
        max_num_batched_tokens: the most tokens in a step. Longer prompts use chunked prefill.
        enable_prefix_caching: reuse the KV of a prefix that prompts share.
        enforce_eager: use no CUDA graphs.
        load_format: ``"dummy"`` makes random weights, and needs only config.json.
        seed: for requests that have none of their own.
        revision: a Hub model's branch, tag or commit.
        gpu_memory_utilization: the share of the GPU's total memory for the weights, activations
            and KV cache together. By default the KV cache takes 90% of what the weights leave
            free. It has no effect on CPU. With `num_pages`, it bounds only a hybrid's states.
        quantize_lm_head: round the LM head to 4 bits as it loads, with 8-bit activations. It works
            with any other weights, and a tied embedding stays in floats.
        enable_expert_parallel: give each rank whole experts, and not a slice of every expert.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        tensor_parallel_size: int = 1,
        overlap_min_tokens: int | None = None,
        max_model_len: int | None = None,
        page_size: int = 16,
        num_pages: int | None = None,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int = 8192,
        enable_prefix_caching: bool = True,
        enforce_eager: bool = False,
        load_format: str = "auto",
        seed: int = 0,
        revision: str | None = None,
        gpu_memory_utilization: float | None = None,
        quantize_lm_head: bool = False,
        enable_expert_parallel: bool = False,
    ) -> None:
        options = Options(
            dtype=dtype,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
            tensor_parallel_size=tensor_parallel_size,
            overlap_min_tokens=overlap_min_tokens,
            max_model_len=max_model_len,
            page_size=page_size,
            num_pages=num_pages,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            enable_prefix_caching=enable_prefix_caching,
            enforce_eager=enforce_eager,
            load_format=load_format,
            seed=seed,
            revision=revision,
            gpu_memory_utilization=gpu_memory_utilization,
            quantize_lm_head=quantize_lm_head,
            enable_expert_parallel=enable_expert_parallel,
        )
        self._open_engine: Engine | None = build_engine(model, device, options)
        self._added: dict[str, Request] = {}  # until `step` has reported their end

    def close(self) -> None:
        """Abort all requests, and free the weights, the KV cache and the CUDA graphs.

        With tensor parallelism on GPUs, call it on every rank before ``destroy_process_group()``,
        which otherwise waits forever for the graphs. Leaving a ``with`` block calls it too.
        A stream, or a call on another thread, that it cuts short raises `ValueError`.
        """
        if self._open_engine is not None:
            despite_interrupt(self._open_engine.close)
            self._open_engine, self._added = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None or self._open_engine.is_closed:
            raise ValueError(CLOSED)
        return self._open_engine

    def _or_defaults(self, params: SamplingParams | None) -> ParamsOrDefaults:
        return params or self._engine.generation_config.sampling_params

    def load_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite any of the weights in place, as after a step of training.

        CUDA graphs stay valid, and the prefix cache is dropped. Unfinished requests keep their
        tokens, and go on under the new weights. A wrong name, shape or dtype changes nothing.
        After Ctrl-C in the middle of it, the model refuses to run until the call is repeated.

        Args:
            named_tensors: (name, tensor) pairs or a mapping, named as in a transformers or PEFT
                model's state dict. They may have any float dtype and device, and may be DTensors.
                With tensor parallelism, every rank makes the same call.
        """
        self._engine.load_weights(named_tensors)

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Return the model's transformers tokenizer."""
        if self._engine.tokenizer is None:
            raise ValueError("the model has no tokenizer")
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Return what a request without its own uses: those of generation_config.json."""
        return self._engine.generation_config.sampling_params()

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continue every prompt, batched, and return the results in order.

        A completion whose logits become NaN or infinite finishes with ``"error"``, and a warning
        gives the cause. The others go on.

        Args:
            prompts: one string, or a list whose items are strings or lists of token ids.
            sampling_params: one for all, or one for each prompt; by default the model's own.
            use_tqdm: show a progress bar, if stderr is a terminal.
        """
        each_prompt = [prompts] if isinstance(prompts, str | Mapping) else bounded_list(prompts)
        params: Sequence[ParamsOrDefaults]
        if isinstance(sampling_params, Sequence):
            params = sampling_params
        else:
            params = [self._or_defaults(sampling_params)] * len(each_prompt)
        if len(params) != len(each_prompt):
            raise ValueError(f"{len(params)} sampling_params came for {len(each_prompt)} prompts")
        request_ids = [str(index) for index in range(len(params))]
        requests = open_requests(self._engine, request_ids, each_prompt, params)
        results = list(results_in_order(self._engine, requests, use_tqdm))
        if failures := describe_failures(results):
            warnings.warn(failures, RuntimeWarning, stacklevel=2)
        return results

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them, through the model's chat template.

        Args:
            messages: each has a ``role``, and ``content`` that is text or a list of text parts.
            sampling_params: as in `generate`.
            use_tqdm: as in `generate`.
            tools: JSON schemas of functions, for the template. Calls come back as plain text.
            chat_template_kwargs: more variables for the template, such as ``enable_thinking``.
            add_generation_prompt: start the assistant's turn. It is on unless the last message
                is continued.
            continue_final_message: go on with the last message, rather than answer it.
        """
        options = ChatOptions(
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        tokenizer, limits = self._engine.tokenizer, self._engine.limits
        conversations = bounded_list(as_conversations(messages))
        prompts = [chat_prompt(tokenizer, limits, each, options) for each in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None
    ) -> Iterator[str]:
        """Continue one prompt, or answer one conversation, a piece of text for each token.

        No piece splits a character or shows a part of a stop string, so some are empty. Closing
        the iterator aborts the request. Logits that are NaN or infinite raise `FloatingPointError`.
        """
        return open_stream(self._engine, prompt, self._or_defaults(sampling_params))

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None
    ) -> None:
        """Queue a request for `step`, under an id that no unfinished one has."""
        with self._engine.lock:
            if request_id in self._added:
                raise ValueError(f"request {request_id} is already running: choose another id")
            given = self._or_defaults(params)
            (completions,) = open_requests(self._engine, [request_id], [prompt], [given])
            try:
                self._added[request_id] = completions
                self._engine.start(completions)
            except BaseException:
                self.abort(request_id)
                raise

    def step(self) -> list[RequestOutput]:
        """Run the model once, and return all that each request has so far, if it has changed.

        After an error or Ctrl-C the requests are still there, and go on at the next call.
        """
        engine, changed = self._engine, dict[str, Request]()
        try:
            with engine.lock:
                engine.step()
                for completion in list(engine.advanced):
                    completions = self._added.get(completion.request.request_id)
                    if completions and completions[0].request is completion.request:
                        changed[completion.request.request_id] = completions
                engine.update_text([each for request in changed.values() for each in request])
                results = [snapshot(first.request) for first, *_ in changed.values()]
                engine.advanced.clear()
                for result in results:
                    if result.finished:
                        self._added.pop(result.request_id, None)
            return results
        except BaseException:
            with engine.lock:  # the caller got nothing, so the next call reports these again
                self._added |= changed
                engine.advanced |= {first: None for first, *_ in changed.values()}
            raise

    def abort(self, request_id: str) -> None:
        """Drop a request and free its pages. An id that is unknown or finished is ignored."""
        despite_interrupt(self._abort, request_id)

    def _abort(self, request_id: str) -> None:
        with self._engine.lock:
            if request_id in self._added:
                self._engine.abort(self._added[request_id])
                del self._added[request_id]

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has more to report."""
        return bool(self._added)


def engine_of(llm: LLM) -> Engine:
    """Return the engine behind an `LLM`, for the commands and benchmarks. It is not public."""
    return llm._engine
