"""`LLM`, the engine's public face."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from fusedops.comm.ops import Communicator
from fusedops.engine.cache import allocate_cache, default_num_pages
from fusedops.engine.core import Engine
from fusedops.engine.model import Decoder
from fusedops.engine.outputs import RequestOutput
from fusedops.engine.pages import PagePool
from fusedops.engine.params import SamplingParams
from fusedops.engine.placement import choose_device, parse_dtype
from fusedops.engine.prompts import Conversation, Prompt, as_conversations, make_request
from fusedops.engine.scheduler import Scheduler
from fusedops.engine.sharding import check_divides
from fusedops.engine.team import Team, join_ranks
from fusedops.runtime.checks import check_choice, check_range

Params = SamplingParams | Sequence[SamplingParams] | None
Prompts = str | Mapping[str, Any] | Sequence[Prompt]

_ACT_BITS = {None: None, "w4a4": 4, "w4a8": 8}


class LLM:
    """Generates text from a llama, mistral, qwen2, qwen3, mixtral, qwen3_moe or granitemoe model.

    Args:
        model: a Hub name, or a folder with config.json and safetensors weights. Without a
            tokenizer it works on token ids.
        dtype: ``"bfloat16"``, ``"float16"``, ``"float32"``, or ``"auto"``: the checkpoint's on a
            GPU, and the fastest on CPU.
        device: ``"auto"`` takes a GPU if there is one.
        quantization: ``"w4a4"`` or ``"w4a8"`` rounds float weights to 4 bits as they load. A
            quantized folder needs neither; given one, it sets the activations' bits.
        tensor_parallel_size: ranks to share the model. Each runs the same script, under torchrun.
        overlap_min_tokens: between ranks, cut a step of at least this many tokens in two, so that
            one half communicates while the other computes. TokenWeave starts at 1,024.
        max_model_len: the most tokens in a prompt and its completion; the model's by default.
        page_size: tokens in a page of the cache.
        num_pages: the cache's size; by default what fits in memory.
        max_num_seqs: the most sequences in a step.
        max_num_batched_tokens: the most tokens in a step. Longer prompts go in chunks.
        seed: for requests that have none of their own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        quantization: str | None = None,
        tensor_parallel_size: int = 1,
        overlap_min_tokens: int | None = None,
        max_model_len: int | None = None,
        page_size: int = 16,
        num_pages: int | None = None,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int = 8192,
        seed: int = 0,
    ) -> None:
        check_choice("quantization", quantization, _ACT_BITS)
        page_size, max_num_seqs = _size("page_size", page_size), _size("max_num_seqs", max_num_seqs)
        max_num_batched_tokens = _size("max_num_batched_tokens", max_num_batched_tokens)
        if max_model_len is not None:
            max_model_len = _size("max_model_len", max_model_len)
        if num_pages is not None:
            num_pages = _size("num_pages", num_pages)
        if overlap_min_tokens is not None:
            overlap_min_tokens = _size("overlap_min_tokens", overlap_min_tokens)
        world_size = _size("tensor_parallel_size", tensor_parallel_size)
        device, chosen_dtype = choose_device(device), parse_dtype(dtype)

        # Imported here, so that `import fusedops` needs and loads no model library.
        from fusedops.engine.loading.opened import OpenedModel

        opened = OpenedModel(model)
        max_model_len = max_model_len or opened.config.max_positions
        check_range("max_model_len", max_model_len, 1, opened.config.max_positions)
        if opened.config.quantization is None:
            check_divides(opened.config, world_size)  # before any weight is downloaded
        shard, device = join_ranks(world_size, device)
        loader = opened.loader(chosen_dtype, device, _ACT_BITS[quantization], shard)
        weights, team = loader.load(), None
        if world_size > 1:
            sizes: dict[str, Any] = {
                "max_tokens": max_num_batched_tokens,
                "hidden": opened.config.hidden_size,
            }
            team = Team(Communicator(dtype=loader.dtype, device=device, **sizes))
            limits = max_model_len, page_size, num_pages, max_num_seqs, overlap_min_tokens
            team.check_alike("arguments", (limits, quantization, seed))
        decoder = Decoder(shard.local(opened.config), weights, max_model_len, team)

        num_pages = num_pages or default_num_pages(
            decoder, page_size, max_model_len, max_num_seqs, max_num_batched_tokens
        )
        num_pages = team.least(num_pages) if team else num_pages
        cache = allocate_cache(decoder, num_pages, page_size)
        scheduler = Scheduler(PagePool(num_pages, page_size), max_num_seqs, max_num_batched_tokens)
        self._engine = Engine(
            decoder,
            cache,
            scheduler,
            opened.tokenizer,
            max_model_len,
            seed,
            overlap_min_tokens if team else None,
        )
        self._one_caller_at_a_time = threading.Lock()

    def generate(self, prompts: Prompts, sampling_params: Params = None) -> list[RequestOutput]:
        """Continue every prompt, batched, and return the results in order.

        Args:
            prompts: one string, or a list whose items are strings or lists of token ids.
            sampling_params: one for all, or one for each prompt.
        """
        *_, requests = self._stream(prompts, sampling_params)
        return requests

    def chat(
        self, messages: Conversation | Sequence[Conversation], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them, through the model's chat template."""
        tokenizer = self._engine.tokenizer
        if tokenizer is None or not tokenizer.chat_template:
            raise ValueError("the model has no chat template: use generate")
        prompts = [
            tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=False)
            for each in as_conversations(messages)
        ]
        return self.generate(prompts, sampling_params)

    def _stream(self, prompts: Prompts, params: Params) -> Iterator[list[RequestOutput]]:
        """Yields the same results before the first step and after each, as they fill in."""
        each_prompt = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if not isinstance(params, Sequence):
            params = [params or SamplingParams()] * len(each_prompt)
        if len(params) != len(each_prompt):
            raise ValueError(f"{len(params)} sampling_params came for {len(each_prompt)} prompts")
        with self._one_caller_at_a_time:
            requests = [
                make_request(self._engine, str(index), prompt, params[index])
                for index, prompt in enumerate(each_prompt)
            ]
            if team := self._engine.model.team:
                team.check_alike("requests", ([r.prompt_token_ids for r in requests], params))
            try:
                for request, each in zip(requests, params, strict=True):
                    self._engine.add(request, each)
                yield requests
                while self._engine.has_work:
                    self._engine.step()
                    yield requests
            finally:
                self._engine.abort_all()


def _size(name: str, size: Any) -> int:
    if not isinstance(size, Integral) or int(size) < 1:
        raise ValueError(f"{name} is {size!r}, expected an integer of at least 1")
    return int(size)
