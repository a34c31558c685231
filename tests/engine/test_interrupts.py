"""After Ctrl-C at any line of a public call, the engine is whole or says that it is not."""

import itertools
import linecache
import sys

import pytest
import torch

from fusedops import LLM
from tests.engine.test_scheduling import as_on_a_gpu, assert_bookkeeping_is_exact
from tests.engine.tiny import add_byte_tokenizer, all_logprobs, greedy, save_tiny, tokens_of

WATCHED = tuple(
    f"fusedops/engine/{name}.py"
    for name in ("llm", "core", "generation", "model/updating", "model/assignments")
)
PARAMS = greedy(2, repetition_penalty=0.5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llama")
    old = save_tiny(folder, vocab_size=257, num_hidden_layers=1)
    add_byte_tokenizer(folder)
    return folder, old


@pytest.fixture
def llm(saved):
    return as_on_a_gpu(LLM(saved[0], dtype="float32", device="cpu", page_size=1))


def is_interrupted(call, place):
    """Run `call` with Ctrl-C at the `place`-th distinct line that it reaches, if there is one."""
    seen = set()

    def trace(frame, event, _):
        path, line = frame.f_code.co_filename, frame.f_lineno
        if not path.endswith(WATCHED):
            return None
        # Python itself can't be interrupted between a with block and its exit.
        if event == "line" and not linecache.getline(path, line).lstrip().startswith("with "):
            seen.add((path, line, frame.f_back.f_lineno))
            if len(seen) > place:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def drain(llm):
    results = [result for _ in range(4) for result in llm.step() if result.finished]
    assert not llm.has_unfinished_requests()
    assert_idle(llm)
    return results


def assert_idle(llm):
    assert_bookkeeping_is_exact(llm)
    assert not llm._engine._unfinished


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_a_whole_request_is_dropped(llm, method):
    def call():
        return list(getattr(llm, method)("ab", PARAMS))

    expected = tokens_of(llm.generate("ab", PARAMS))
    for place in itertools.count():
        if not is_interrupted(call, place):
            break
        assert_idle(llm)
    assert place > 50
    assert tokens_of(llm.generate("ab", PARAMS)) == expected


def test_a_step_loses_no_result(llm):
    params = greedy(1)
    expected = tokens_of(llm.generate([[1]], params))
    for place in itertools.count():
        llm.add_request("a", [1], params)
        if not is_interrupted(llm.step, place):
            break
        assert tokens_of(drain(llm)) == expected
    assert place > 50


@pytest.mark.parametrize("method", ["add_request", "abort"])
def test_a_request_is_there_whole_or_not_at_all(llm, method):
    expected = tokens_of(llm.generate([[1]], PARAMS))
    arguments = ("a", [1], PARAMS) if method == "add_request" else ("a",)
    for place in itertools.count():
        if method == "abort":
            llm.add_request("a", [1], PARAMS)
        if not is_interrupted(lambda: getattr(llm, method)(*arguments), place):
            break
        assert tokens_of(drain(llm)) in ([], expected)
    assert place > 10


def test_an_update_is_all_old_or_all_new_or_must_be_repeated(llm, saved):
    names = "model.norm.weight", "model.layers.0.self_attn.v_proj.weight"
    old = {name: saved[1].state_dict()[name] for name in names}
    new, outcomes = {name: -tensor.flip(0) for name, tensor in old.items()}, set()

    def logprobs():
        return tuple(all_logprobs(llm, [[1, 2, 3]], 1)[0][1].flatten().round(decimals=2).tolist())

    def is_close(first, second):
        return first == pytest.approx(second, abs=0.02)

    llm.load_weights(new)
    known = {"new": logprobs()}
    for place in itertools.count():
        llm.load_weights(old)
        known["old"] = logprobs()  # which also fills the prefix cache
        if not is_interrupted(lambda: llm.load_weights(new), place):
            break
        try:
            found = logprobs()
        except RuntimeError:
            llm.load_weights({names[0]: new[names[0]]})
            with pytest.raises(RuntimeError, match="load_weights was interrupted"):
                llm.step()
            llm.load_weights(new)
            assert is_close(logprobs(), known["new"])
            outcomes.add("refused")
        else:
            outcomes.add(next(name for name in known if is_close(found, known[name])))
    assert {"old", "refused"} <= outcomes


def test_an_interrupted_close_has_closed_or_has_done_nothing(saved):
    for place in (0, 1, 3, 5, 8, 20):
        llm = LLM(saved[0], device="cpu")
        llm.add_request("a", [1], PARAMS)
        assert is_interrupted(llm.close, place)
        if place < 2:
            assert len(drain(llm)) == 1
        else:
            with pytest.raises(ValueError, match="the LLM is closed"):
                llm.step()
        llm.close()


@pytest.mark.parametrize("num_taken", [0, 2])
def test_closing_during_a_stream_is_an_error(llm, num_taken):
    stream = llm.stream("ab", greedy(20))
    list(itertools.islice(stream, num_taken))
    llm.close()
    with pytest.raises(ValueError, match="the LLM is closed"):
        list(stream)


def test_closing_from_another_thread_fails_generate(llm, monkeypatch):
    engine, step = llm._engine, llm._engine.step
    monkeypatch.setattr(engine, "step", lambda: (step(), llm.close()))
    with pytest.raises(ValueError, match="the LLM is closed"):
        llm.generate("ab", greedy(20))
