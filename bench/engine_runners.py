"""The engine and its peers behind one call: greedy requests in, each one's token count out."""

import time
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from fusedops import LLM, SamplingParams
from fusedops.engine.llm import engine_of

Request = tuple[list[int], int]  # a prompt, and how many tokens to generate
_STATIC_BATCH = 32


def _greedy(count: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)


class Ours:
    def __init__(self, folder: str, device: torch.device, **options: Any) -> None:
        self.llm = LLM(folder, device=device, load_format="dummy", **options)
        self.bytes_per_token = engine_of(self.llm).model.bytes_per_token

    def __call__(self, requests: list[Request]) -> list[int]:
        params = [_greedy(count) for _, count in requests]
        results = self.llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    def busy_share(self, requests: list[Request]) -> float:
        """Of the whole run, the time that kernels and copies took. Profiling only lowers it."""
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            start = time.perf_counter()
            self(requests)
            seconds = time.perf_counter() - start
        # The raw events, since a tree of half a million takes minutes to build.
        profiler: Any = trace.profiler
        events = profiler.kineto_results.events()
        return (
            sum(e.duration_ns() for e in events if e.device_type().name == "CUDA") / 1e9 / seconds
        )


class _Transformers:
    def __init__(self, folder: str, device: torch.device) -> None:
        import transformers

        config = transformers.AutoConfig.from_pretrained(folder)
        with device:
            self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        self.device = device
        weights = sum(parameter.nbytes for parameter in self.model.parameters())
        self.bytes_per_token = weights - self.model.get_input_embeddings().weight.nbytes


class GenerateBatch(_Transformers):
    """Through `generate_batch`'s manager, which alone takes a length for each request. It keeps its
    cache and graphs between calls.
    """

    def __call__(self, requests: list[Request]) -> list[int]:
        import transformers

        config = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
        # Left to itself it fills the device's memory, which a rehearsal has no time for.
        is_rehearsal = self.model.config.num_hidden_layers == 1
        sizes = {"num_blocks": 8, "max_batch_tokens": 256} if is_rehearsal else {}
        with self.model.continuous_batching_context_manager(
            config,
            continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
            persistent_manager=True,
        ) as manager:
            names = [manager.add_request(p, max_new_tokens=count) for p, count in requests]
            counts: dict[str, int] = {}
            while len(counts) < len(names) and manager.is_running():
                if (result := manager.get_result(timeout=1)) and result.is_finished():
                    counts[result.request_id] = len(result.generated_tokens)
        return [counts.get(name, 0) for name in names]


class CompiledGenerate(_Transformers):
    """With a static cache `generate` compiles itself on a GPU. Requests of like output lengths go
    together, padded on the left.
    """

    def __call__(self, requests: list[Request]) -> list[int]:
        counts = [0] * len(requests)
        order = sorted(range(len(requests)), key=lambda index: requests[index][1])
        cache_length = max(len(p) for p, _ in requests) + max(count for _, count in requests)
        for start in range(0, len(order), _STATIC_BATCH):
            chosen = order[start : start + _STATIC_BATCH]
            prompts = [torch.tensor(requests[index][0]) for index in chosen]
            ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left").to(self.device)
            tokens = self.model.generate(
                ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=requests[chosen[-1]][1],
                do_sample=False, pad_token_id=0, cache_implementation="static",
                max_cache_len=cache_length,
            ).cpu()  # fmt: skip
            for index in chosen:
                counts[index] = min(tokens.shape[1] - ids.shape[1], requests[index][1])
        return counts
