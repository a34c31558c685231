"""Pages, prefixes, preemption, running ahead and padded steps: none may change a token."""

import functools
import random
import sys
from collections import Counter

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import fusedops
from fusedops import LLM, SamplingParams
from fusedops.engine.running import staging
from tests.engine.tiny import VOCAB, greedy, random_prompts, save_tiny, tokens_of
from tests.support import counted


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    save_tiny(folder := tmp_path_factory.mktemp("llama"), max_position_embeddings=1024)
    return folder


def as_on_a_gpu(llm):
    """Two steps in flight, and decode padded into fixed buffers."""
    llm._engine.steps_in_flight, llm._engine.runner.graphs.is_enabled = 2, True
    return llm


def plain_llm(folder, **options):
    return LLM(folder, enable_prefix_caching=False, enforce_eager=True, **options)


def assert_bookkeeping_is_exact(llm):
    scheduler = llm._engine.scheduler
    pool, held = scheduler.pool, Counter(p for s in scheduler.running for p in s.pages)
    assert pool.refcounts == [held[page] for page in range(pool.num_pages)]
    assert sorted([*held, *pool._free, *pool._evictable]) == list(range(pool.num_pages))
    assert set(pool._evictable) <= set(pool._key_of) == set(pool._index.values())
    assert not any(sequence.pages.length for sequence in scheduler.waiting)
    assert {*scheduler.running, *scheduler.waiting} == set(llm._engine._completion_of)


@pytest.mark.parametrize(
    ("family", "runs_ahead", "num_pages"),
    [
        ("llama", False, 9),
        ("llama", True, 9),
        pytest.param("gemma3_text", True, 6, marks=pytest.mark.slow),
        pytest.param("mistral", True, 4, marks=pytest.mark.slow),
    ],
)
def test_arrivals_aborts_and_preemptions(tmp_path, family, runs_ahead, num_pages):
    save_tiny(folder := tmp_path, family)
    alone, events = plain_llm(folder), Counter()
    stems = random_prompts(16, 16)

    @functools.cache
    def expected(prompt, count, stop):
        return tokens_of(alone.generate([prompt], greedy(count, stop_token_ids=stop)))[0]

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.llm = LLM(
                folder, page_size=4, num_pages=num_pages, max_num_seqs=5, max_num_batched_tokens=11
            )
            self.llm = as_on_a_gpu(self.llm) if runs_ahead else self.llm
            self.live, self.count = {}, 0

        @rule(stem=st.sampled_from(stems), length=st.integers(0, 16), tail=st.integers(0, 2),
              count=st.integers(1, 14), stops=st.booleans())  # fmt: skip
        def arrive(self, stem, length, tail, count, stops):
            self.count += 1
            key = (*stem[:length], *[length] * tail) or (1,), count, tuple(range(12 * stops))
            self.live[str(self.count)] = key
            self.llm.add_request(str(self.count), key[0], greedy(count, stop_token_ids=key[2]))

        @rule(choice=st.integers(0, 9))
        def abort(self, choice):
            if choice < len(self.live):
                self.llm.abort(name := list(self.live)[choice])
                del self.live[name]
                events["abort"] += 1

        @rule(steps=st.integers(1, 4))
        def step(self, steps):
            scheduler = self.llm._engine.scheduler
            for _ in range(steps):
                before = set(scheduler.running)
                for result in self.llm.step():
                    tokens, wanted = (
                        result.outputs[0].token_ids,
                        expected(*self.live[result.request_id]),
                    )
                    assert tokens == (wanted if result.finished else wanted[: len(tokens)])
                    events["cached"] += result.num_cached_tokens > 0
                    if result.finished:
                        del self.live[result.request_id]
                events["preempted"] += len(before & set(scheduler.waiting))
                self.accounts()

        @invariant()
        def accounts(self):
            assert_bookkeeping_is_exact(self.llm)
            assert self.llm.has_unfinished_requests() == bool(self.live)

        def teardown(self):
            self.step(200)
            assert not self.live
            pool = self.llm._engine.scheduler.pool
            assert pool.num_free == pool.num_pages

    run_state_machine_as_test(Machine, settings=settings(max_examples=25, stateful_step_count=30))
    assert min(events[name] for name in ("abort", "cached", "preempted")) > 0, events


@pytest.mark.parametrize(("length", "cached"), [(8, 4), (9, 8), (4, 0)])
def test_a_cached_prompt_gives_a_cold_runs_tokens(folder, backend, length, cached):
    llm, prompts = LLM(folder, page_size=4), random_prompts(length)
    cold, warm = (llm.generate(prompts, greedy(3))[0] for _ in range(2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, cached)
    assert cold.outputs == warm.outputs


def test_a_page_is_shared_only_after_the_same_prefix_and_only_if_asked(folder):
    first, second, tail = random_prompts(4, 4, 5)
    prompts = [first + tail, second + tail, first + tail]
    results = LLM(folder, page_size=4).generate(prompts, greedy(3))
    plain = plain_llm(folder, page_size=4).generate(prompts, greedy(3))
    assert [each.num_cached_tokens for each in results + plain] == [0, 0, 8, 0, 0, 0]
    assert tokens_of(results) == tokens_of(plain)


def test_a_request_preempted_one_past_a_page_meets_its_own_pages(folder, backend):
    prompts, params = random_prompts(3, 4), [greedy(7), SamplingParams(max_tokens=6, seed=1)]
    llm = LLM(folder, page_size=4, num_pages=4)
    assert tokens_of(llm.generate(prompts, params)) == tokens_of(
        plain_llm(folder).generate(prompts, params)
    )


def test_cached_prefixes_feed_the_plan_and_are_read_once(folder, kernels):
    (prefix,), loaded = random_prompts(256), []
    for is_cached in (False, True):
        llm = LLM(folder, device="cpu", enable_prefix_caching=is_cached)
        for index in range(4):
            llm.add_request(str(index), [*prefix, index], greedy(2))
        with fusedops.backend("reference"):
            llm.step()
        with counted() as launches:
            llm.step()
        loaded.append(
            sum(launch.total.loaded["k"] for launch in launches if "attention" in launch.kernel)
        )
    assert loaded[0] > 3.5 * loaded[1]


def test_padded_steps_reuse_their_buffers_as_keys_grow(folder, backend):
    # The longest crosses into a wider page table, and the batch shrinks from 3 rows to 1.
    prompts, params = (
        random_prompts(125, 2, 9),
        [greedy(7), greedy(3), SamplingParams(max_tokens=5, seed=0)],
    )
    llm = as_on_a_gpu(LLM(folder, page_size=1))
    with fusedops.backend("reference"):
        expected = tokens_of(plain_llm(folder).generate(prompts, params))
    assert tokens_of(llm.generate(prompts, params)) == expected
    graphs = llm._engine.runner.graphs
    assert graphs.is_enabled
    if backend == "triton" or llm._engine.model.device.type == "cpu":
        assert [key[1][6] for key in graphs._replays] == [(4, 128), (2, 128), (2, 256), (1, 256)]


def test_padding_writes_no_key(folder):
    llm = as_on_a_gpu(LLM(folder, page_size=4, num_pages=8))
    keys = llm._engine.runner.cache[0].tensors[0].fill_(torch.nan)
    llm.generate(random_prompts(2, 3, 1), greedy(4))
    assert keys[..., 0, 0].isfinite().sum() == 6 + 3 * 3


def test_a_step_makes_one_transfer_each_way_and_the_next_is_queued_first(folder, monkeypatch):
    events = []
    for owner, name in ((staging.StagingBuffer, "send"), (staging.HostCopy, "wait")):
        monkeypatch.setattr(owner, name, recording(getattr(owner, name), events))
    as_on_a_gpu(LLM(folder)).generate(random_prompts(5, 2), [greedy(3), greedy(3, logprobs=2)])
    assert events == ["send", "send", "wait", "send", "wait", "wait"]


def recording(function, events):
    return lambda *args, **options: events.append(function.__name__) or function(*args, **options)


@pytest.mark.gpu
def test_steps_wait_for_the_device_only_to_collect(folder):
    llm, params = (
        LLM(folder),
        [greedy(9), SamplingParams(top_k=5, top_p=0.9, logprobs=1, max_tokens=3)],
    )
    prompts = random_prompts(20, 3)
    for _ in range(2):
        llm.generate(prompts, params[::-1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        llm.generate(prompts, params[::-1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert llm._engine.runner.graphs._replays


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_ctrl_c_at_any_line_leaks_no_page_and_changes_no_token(folder, runs_ahead):
    prompts = [[*range(9)], [*range(6), 50], [VOCAB - 1]]
    params = [greedy(6), SamplingParams(max_tokens=7, seed=2, n=2, logprobs=0), greedy(3)]
    expected = [
        [o.token_ids for o in each.outputs] for each in plain_llm(folder).generate(prompts, params)
    ]
    llm, rng = LLM(folder, page_size=4, num_pages=6), random.Random(0)
    llm = as_on_a_gpu(llm) if runs_ahead else llm
    watched = ("engine/core.py", "/scheduler.py", "/pages.py", "requests/completion.py")

    def interrupt(frame, event, _):
        # Python itself can't be interrupted between a with block and its exit.
        if not frame.f_code.co_filename.endswith(watched) or frame.f_code.co_name in (
            "_change",
            "step",
        ):
            return None
        if event == "line" and rng.random() < 1 / 600:
            raise KeyboardInterrupt
        return interrupt

    interruptions = 0
    while interruptions < 60:
        finished = {}
        for index, request in enumerate(zip(prompts, params, strict=True)):
            llm.add_request(str(index), *request)
        while llm.has_unfinished_requests():
            sys.settrace(interrupt)
            try:
                finished |= {each.request_id: each.outputs for each in llm.step()}
            except KeyboardInterrupt:
                interruptions += 1
            finally:
                sys.settrace(None)
        assert [[o.token_ids for o in finished[str(i)]] for i in range(3)] == expected
        assert [len(output.logprobs) for output in finished["1"]] == [7, 7]
        assert_bookkeeping_is_exact(llm)
        assert llm._engine.scheduler.pool.num_free == 6


def test_an_abort_from_inside_a_step_waits_for_its_end(folder, monkeypatch):
    """As when the garbage collector closes an abandoned stream."""
    llm, (first, second) = as_on_a_gpu(LLM(folder, page_size=4)), random_prompts(9, 5)
    expected = tokens_of(llm.generate([first], greedy(5)))
    llm.add_request("abandoned", second, greedy(50))
    pool, launch = llm._engine.scheduler.pool, llm._engine.runner.launch
    monkeypatch.setattr(
        llm._engine.runner, "launch", lambda *step: llm.abort("abandoned") or launch(*step)
    )
    assert tokens_of(llm.generate([first], greedy(5))) == expected
    assert (llm._engine.scheduler.pool, pool.num_free) == (pool, pool.num_pages)
