from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from fusedops import LLM, SamplingParams
from fusedops.engine.running import sampler
from tests.engine.tiny import (
    add_byte_tokenizer,
    all_logprobs,
    edit_json,
    greedy,
    random_prompts,
    save_tiny,
    tokens_of,
)
from tests.support import every_fp8


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path)
    return tmp_path


def all_pages_are_free(llm):
    pool = llm._engine.scheduler.pool
    return pool.num_free == pool.num_pages


@pytest.mark.parametrize(
    "limits",
    [{}, {"max_num_batched_tokens": 5}, {"max_num_seqs": 2}, {"num_pages": 9}],
    ids=["together", "chunked", "queued", "preempted"],
)
def test_a_batch_gives_each_prompt_its_own_tokens(folder, limits):
    prompts, params = random_prompts(4, 23, 1, 8, 5), [greedy(n) for n in (9, 3, 12, 7, 1)]
    alone = LLM(folder)
    expected = [
        tokens_of(alone.generate([p], each))[0] for p, each in zip(prompts, params, strict=True)
    ]
    llm = LLM(folder, page_size=4, **limits)
    results = llm.generate(prompts, params)
    assert tokens_of(results) == expected
    assert [result.prompt_token_ids for result in results] == prompts
    assert all_pages_are_free(llm)


@pytest.mark.parametrize(("limit", "count"), [({"max_model_len": 10}, 4), ({"num_pages": 3}, 7)])
def test_outgrowing_a_limit_finishes_with_length(folder, limit, count):
    for result in LLM(folder, page_size=4, **limit).generate(random_prompts(6, 6), greedy(None)):
        assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (
            count,
            "length",
        )


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("as_list", [False, True])
def test_end_tokens(folder, file, as_list):
    prompts = random_prompts(5)
    (tokens,) = tokens_of(LLM(folder).generate(prompts, greedy(8)))
    until_end = tokens[: tokens.index(tokens[3]) + 1]
    assert tokens_of(LLM(folder).generate(prompts, greedy(8, stop_token_ids=[tokens[3]]))) == [
        until_end
    ]
    edit_json(folder / file, eos_token_id=[tokens[3]] if as_list else tokens[3])
    llm = LLM(folder)
    output = llm.generate(prompts, greedy(8))[0].outputs[0]
    assert (output.token_ids, output.finish_reason) == (until_end, "stop")
    assert tokens_of(llm.generate(prompts, greedy(8, ignore_eos=True))) == [tokens]


def test_a_seed_gives_the_same_samples_in_any_batch(folder):
    llm, prompts, seeded = LLM(folder), random_prompts(5, 9), SamplingParams(seed=3, n=2)
    alone = llm.generate(prompts[:1], seeded)[0].outputs
    assert alone == llm.generate(prompts[::-1], [SamplingParams(), seeded])[1].outputs
    assert [output.index for output in alone] == [0, 1]
    assert alone[0].token_ids != alone[1].token_ids


def test_text_stop_strings_and_chat(tmp_path):
    save_tiny(tmp_path, vocab_size=257)
    tokenizer, llm = add_byte_tokenizer(tmp_path), LLM(tmp_path)
    (result,) = llm.generate("héllo", greedy(30))
    text = result.outputs[0].text
    assert (result.prompt, result.prompt_token_ids) == ("héllo", tokenizer.encode("héllo"))
    assert text == tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)

    stop = next(symbol for symbol in text[5:] if symbol.isascii())
    output = llm.generate("héllo", greedy(30, stop=[stop]))[0].outputs[0]
    assert (output.text, output.finish_reason) == (text.partition(stop)[0], "stop")

    (answer,) = llm.chat([{"role": "user", "content": "hi"}], greedy(1))
    assert tokenizer.decode(answer.prompt_token_ids) == "user: hi</s>bot:"
    for messages in ("hi", ["hi"], {"role": "user", "content": "hi"}, []):
        with pytest.raises(ValueError, match="messages must be a list such as"):
            llm.chat(messages)


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([], ValueError, "request 1 has an empty prompt"),
        ([1, 96], ValueError, "request 1 has token id 96, expected 0 to 95"),
        ([-1], ValueError, "request 1 has token id -1"),
        ([1] * 128, ValueError, "request 1 has 128 prompt tokens.*max_model_len=128"),
        ([1] * 33, ValueError, "request 1 has 33 prompt tokens, and the KV cache holds 32"),
        ("text", ValueError, "request 1 is text, and the model has no tokenizer"),
        ([1.5], TypeError, "request 1 is neither"),
        ({"text": [1]}, ValueError, "request 1 has keys"),
        (7, TypeError, "request 1 is neither"),
    ],
)
def test_a_bad_prompt_is_named_before_any_work(folder, prompt, error, message):
    llm = LLM(folder, num_pages=2)
    with pytest.raises(error, match=message):
        llm.generate([[1, 2], prompt])
    assert not llm._engine.scheduler.waiting


def test_the_engine_survives_an_interrupt(folder, monkeypatch):
    llm, prompts = LLM(folder), random_prompts(20, 3)
    expected = tokens_of(llm.generate(prompts, greedy(4)))

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(sampler, "sample", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompts)
    assert all_pages_are_free(llm)
    assert tokens_of(llm.generate(prompts, greedy(4))) == expected


def test_a_model_loaded_in_inference_mode_runs_outside_it(folder):
    with torch.inference_mode():
        llm = LLM(folder)
    assert len(tokens_of(llm.generate([[1]], greedy(2)))[0]) == 2


def test_threads_autocast_and_vllms_dict_prompts_change_nothing(folder):
    llm, params = LLM(folder), greedy(20)
    expected = tokens_of(llm.generate([[1, 2, 3]], params))
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda _: tokens_of(llm.generate([[1, 2, 3]], params)), range(3))
    assert list(results) == [expected] * 3
    with torch.autocast(llm._engine.model.device.type):
        assert tokens_of(llm.generate({"prompt_token_ids": [1, 2, 3]}, params)) == expected


def test_step_reports_each_gain_once_and_generate_leaves_other_requests_running(folder):
    llm, (first, second) = LLM(folder), random_prompts(5, 3)
    expected = tokens_of(llm.generate([first, second], greedy(4)))
    llm.add_request("a", first, greedy(4))
    llm.add_request("b", second, greedy(50))
    with pytest.raises(ValueError, match="request a is already running"):
        llm.add_request("a", second)
    with pytest.raises(ValueError, match="request c has an empty prompt"):
        llm.add_request("c", [])
    early = llm.step()
    llm.abort("b")
    llm.abort("unknown")
    assert tokens_of(llm.generate([second], greedy(4))) == expected[1:]
    (last,) = llm.step()
    assert tokens_of(early) == [tokens[:1] for tokens in expected]
    assert (last.request_id, last.finished, last.outputs[0].token_ids) == ("a", True, expected[0])
    assert (llm.has_unfinished_requests(), llm.step(), all_pages_are_free(llm)) == (False, [], True)


def test_a_stream_adds_up_to_the_text_and_closing_it_aborts(tmp_path):
    save_tiny(tmp_path, vocab_size=257)
    add_byte_tokenizer(tmp_path)
    llm, messages = LLM(tmp_path), [{"role": "user", "content": "日本"}]
    pieces = list(llm.stream(messages, greedy(30)))
    assert ("".join(pieces), len(pieces)) == (llm.chat(messages, greedy(30))[0].outputs[0].text, 30)
    stream = llm.stream("hi", greedy(30))
    next(stream)
    stream.close()
    assert all_pages_are_free(llm)


class RoundingCache(transformers.DynamicCache):
    """transformers' KV cache, with every key and value rounded to fp8."""

    def __init__(self, fp8):
        super().__init__()
        self.fp8 = fp8

    def update(self, k, v, *args, **options):
        return super().update(k.to(self.fp8).float(), v.to(self.fp8).float(), *args, **options)


@every_fp8
def test_an_fp8_kv_cache_changes_logits_only_by_its_rounding(tmp_path, backend, fp8):
    model, (prompt,) = save_tiny(tmp_path), random_prompts(20)
    name = "fp8" if fp8 == torch.float8_e4m3fn else "fp8_e5m2"
    llm = LLM(tmp_path, dtype="float32", kv_cache_dtype=name)
    ((tokens, logprobs),) = all_logprobs(llm, [prompt], 2)
    assert llm._engine.runner.cache[0].tensors[0].dtype == fp8
    ids = torch.tensor([prompt + tokens[:-1]])
    rounded, exact = (
        model(ids, past_key_values=cache).logits[0, -2:].log_softmax(-1)
        for cache in (RoundingCache(fp8), None)
    )
    torch.testing.assert_close(logprobs, rounded, rtol=0, atol=1e-4)
    assert (logprobs - exact).abs().max() > 0.01


@pytest.mark.parametrize("family", ["qwen2", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("quantization", [None, "w4a4"])
def test_dummy_weights_need_only_the_config(tmp_path, family, quantization):
    save_tiny(tmp_path, family)
    (tmp_path / "model.safetensors").unlink()
    llm = LLM(tmp_path, load_format="dummy", quantization=quantization)
    output = llm.generate([[1, 2]], greedy(3, logprobs=0))[0].outputs[0]
    assert all(
        -8 < step[t].logprob < 0 for t, step in zip(output.token_ids, output.logprobs, strict=True)
    )


def test_a_terminal_gets_a_progress_bar(folder, capsys, monkeypatch):
    llm = LLM(folder)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    for use_tqdm in (False, True):
        capsys.readouterr()
        llm.generate([[1], [2]], use_tqdm=use_tqdm)
        assert ("Generating" in capsys.readouterr().err) == use_tqdm
