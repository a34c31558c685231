"""`vllm serve` through our backend, as the OpenAI client and the replay benchmark reach it."""

import json

import openai
import pytest

import fusedops
from bench import vllm_replay
from tests.engine.tiny import add_byte_tokenizer, greedy, save_tiny
from tests.vllm_plugin.serving import ON_GPU

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER = [
    *("--dtype", "float32", "--max-model-len", "256", "--max-num-seqs", "4", "--block-size", "32"),
    *("--kv-cache-memory-bytes", str(2**26), "--gpu-memory-utilization", "0.1"),
    *([] if ON_GPU else ["--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}']),
]


@pytest.mark.hub
def test_smollm_answers_the_openai_client():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with fusedops.LLM(SMOLLM, dtype="float32", max_model_len=256, max_num_seqs=1) as llm:
        expected = llm.chat(question, greedy(12))[0].outputs[0].text
    with vllm_replay.serving(SMOLLM, [*SERVER, "--attention-backend", "FUSEDOPS"]) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        request = {"model": SMOLLM, "messages": question, "temperature": 0, "max_tokens": 12}
        answer = client.chat.completions.create(**request).choices[0].message.content
        pieces = client.chat.completions.create(**request, stream=True)
        streamed = "".join(piece.choices[0].delta.content or "" for piece in pieces)
    assert "Paris" in answer
    assert answer == streamed == expected


def test_the_replay_keeps_a_traces_times_and_lengths(tmp_path):
    save_tiny(tmp_path / "model", vocab_size=257, max_position_embeddings=256)
    add_byte_tokenizer(tmp_path / "model")
    (tmp_path / "t.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n5,40,3\n11,70,2\n")
    backends = ["default", "FUSEDOPS"] if ON_GPU else ["FUSEDOPS"]  # the default needs a GPU
    vllm_replay.main(
        str(tmp_path / "model"), SERVER, trace=tmp_path / "t.csv", speedup=2, shared_prefix=32,
        backend=backends, results=tmp_path / "results.json",
    )  # fmt: skip
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == backends
    for figures in results.values():
        assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (110, 5)
        assert figures["duration"] >= 3
