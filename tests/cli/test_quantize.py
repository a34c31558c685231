"""`fusedops quantize` and `fusedops perplexity`, and the folders between them."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fusedops
from fusedops import LLM
from fusedops.engine.quantizing import folder, pipeline
from fusedops.engine.quantizing.output_folder import new_folder
from tests.engine.tiny import (
    add_byte_tokenizer,
    edit_json,
    edit_tensors,
    greedy,
    save_tiny,
    tokens_of,
)
from tests.support import counted, slow_after

TEXT = "".join(f"Line {n}: the café's {n * n} cups, <|not a token|>.\n" for n in range(24))
# Written by the first release of format version 1, from a tiny random model. Never regenerate it.
VERSION_1 = Path(__file__).parent / "quantized_v1"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def tiny(tmp_path, family="llama", **options):
    model = save_tiny(tmp_path / "float", family, vocab_size=257, **options)
    return tmp_path / "float", model, add_byte_tokenizer(tmp_path / "float")


def logprobs(model, **options):
    (result,) = LLM(model, dtype="float32", **options).generate(
        [[5, 9, 30, 2, 17]], greedy(1, logprobs=-1)
    )
    return torch.tensor(
        [entry.logprob for _, entry in sorted(result.outputs[0].logprobs[0].items())]
    )


@pytest.mark.parametrize(
    ("family", "recipe"),
    slow_after(
        6,
        ("llama", "integer"),
        ("qwen2", "apex4-mixed"),
        ("qwen3_moe", "apex4-uniform"),
        ("gpt_oss", "integer"),
        ("llama", "nvfp4"),
        ("qwen3_moe", "nvfp4"),
        ("granitemoe", "integer"),
        ("mixtral", "apex4-mixed"),
        ("gemma3_text", "integer"),
        ("phi3", "apex4-mixed"),
        ("olmo2", "integer"),
        ("smollm3", "integer"),
        ("mixtral", "nvfp4"),
        ("olmo2", "nvfp4"),
        ("glm4_moe", "nvfp4"),
    ),
)
def test_a_quantized_folder_loads_and_stays_close(tmp_path, run, text, monkeypatch, family, recipe):
    sizes = {"moe_intermediate_size": 32} if (family, recipe) == ("qwen3_moe", "nvfp4") else {}
    (source, *_), out = tiny(tmp_path, family, **sizes), tmp_path / "new" / "int4"
    if family == "qwen2":
        monkeypatch.setattr(folder, "_SHARD_BYTES", 1)
    arguments = (
        "--calibration",
        text,
        "--recipe",
        recipe,
        "--act-bits",
        4 if recipe == "nvfp4" else 8,
    )
    assert run("quantize", "--model", source, "--out", out, *arguments)[:2] == (0, f"{out}\n")
    assert (out / "model.safetensors.index.json").exists() == (family == "qwen2")
    assert [path.name for path in out.parent.iterdir()] == ["int4"]
    # Unrelated logits would correlate at about 0.
    assert torch.corrcoef(torch.stack([logprobs(out), logprobs(source)]))[0, 1] > 0.7
    assert len(LLM(out).generate("text", greedy(2))[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("llama", ("--act-bits", 8), "act_bits is 8"),
        ("gpt_oss", (), "gpt_oss stacks its experts"),
        ("qwen3_moe", (), "a multiple of 16, and one is 24"),
        ("deepseek_v3", (), "has latent attention"),
    ],
)
def test_what_nvfp4_cannot_store_is_refused_first(tmp_path, run, family, arguments, message):
    source, out = tiny(tmp_path, family)[0], tmp_path / "q"
    code, _, err = run("quantize", "--model", source, "--out", out, "--recipe", "nvfp4", *arguments)
    assert (code, message in err, out.exists()) == (1, True, False)


def test_weight_only_rounding_is_closest_to_the_floats(tmp_path):
    source, *_ = tiny(tmp_path)
    errors = [
        (logprobs(source, quantization=q) - logprobs(source)).norm() for q in ("w4a16", "w4a4")
    ]
    assert 0 < errors[0] < errors[1]


def test_without_text_it_calibrates_on_the_models_own(tmp_path, run):
    save_tiny(tmp_path / "float", max_position_embeddings=32)
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        assert (
            run(
                "quantize", "--model", tmp_path / "float", "--out", tmp_path / name, "--samples", 2
            )[0]
            == 0
        )
    a, b = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    assert "model.layers.1.mlp.down_proj.smoothing" in a
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    assert (
        "already quantized"
        in run("quantize", "--model", tmp_path / "a", "--out", tmp_path / "c")[2]
    )


def test_a_failure_leaves_nothing_and_a_full_folder_is_kept(tmp_path, run, text, monkeypatch):
    source, *_ = tiny(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    code, _, err = run("quantize", "--model", source, "--out", source)
    assert (code, "is not an empty folder" in err) == (1, True)

    def full_disk(*_):
        raise OSError("no space left")

    monkeypatch.setattr(pipeline.folder, "write_settings", full_disk)
    assert (
        run("quantize", "--model", source, "--out", tmp_path / "q", "--calibration", text)[0] == 1
    )
    assert sorted(tmp_path.rglob("*")) == before


def test_finished_work_is_kept_if_the_folder_fills_meanwhile(tmp_path):
    def fill(out):
        with new_folder(out) as draft:
            (draft / "weights").write_text("done")
            out.mkdir()
            (out / "log").touch()

    with pytest.raises(OSError, match="The finished model is in") as failure:
        fill(tmp_path / "q")
    assert (Path(str(failure.value).partition(" is in ")[2]) / "weights").read_text() == "done"


def test_the_folder_has_the_licence_and_templates_and_usual_permissions(tmp_path, run, text):
    (source, *_), out = tiny(tmp_path), tmp_path / "q"
    kept = ("LICENSE", "additional_chat_templates/tools.jinja")
    for name in kept:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    assert run("quantize", "--model", source, "--out", out, "--calibration", text)[0] == 0
    assert tuple((out / name).read_text() for name in kept) == kept
    assert (out / "model.safetensors").stat().st_mode == text.stat().st_mode


def test_perplexity_equals_transformers_however_the_text_was_saved(tmp_path, run, text):
    source, model, tokenizer = tiny(tmp_path)
    windows = torch.tensor(tokenizer.encode(TEXT)[:150]).view(3, 50)
    expected = math.exp(model(windows, labels=windows).loss)
    for options in ({}, {"encoding": "utf-8-sig", "newline": "\r\n"}):
        text.write_text(TEXT, **{"encoding": "utf-8"} | options)
        arguments = ("--context", 50, "--max-windows", 3, "--json", "--dtype", "float32")
        result = json.loads(run("perplexity", "--model", source, "--text", text, *arguments)[1])
        assert result == {
            "perplexity": pytest.approx(expected, rel=1e-4),
            "windows": 3,
            "tokens": 147,
        }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no UTF-8 text"),
        (TEXT.encode("utf-16"), "is not UTF-8 text"),
        (b"short", "has 5 tokens"),
    ],
    ids=["empty", "utf-16", "short"],
)
def test_unusable_calibration_text(tmp_path, run, text, content, message):
    text.write_bytes(content)
    code, _, err = run(
        "quantize", "--model", tiny(tmp_path)[0], "--out", tmp_path / "q", "--calibration", text
    )
    assert code == 1
    assert f"{text} {message}" in err


@pytest.mark.parametrize("recipe", ["integer", "apex4-mixed"])
def test_a_version_1_folder_gives_what_it_always_gave(backend, recipe):
    expected = json.loads((VERSION_1 / "logprobs.json").read_text())[recipe]
    torch.testing.assert_close(
        logprobs(VERSION_1 / recipe), torch.tensor(expected), rtol=0, atol=0.05
    )


def test_a_faulty_folder_names_the_file_and_the_tensor(tmp_path):
    model = shutil.copytree(VERSION_1 / "integer", tmp_path / "q")
    name = "model.layers.0.self_attn.o_proj"
    edit_json(model / "config.json", intermediate_size=128)
    with pytest.raises(
        ValueError,
        match=r"model\.safetensors: tensor .*gate_up_proj\.codes holds a weight of shape",
    ):
        LLM(model)
    edit_tensors(model, {f"{name}.layout": torch.tensor([1, 64, 48, 16])})
    with pytest.raises(
        ValueError, match=rf"model\.safetensors: tensor {name}\.layout has group size 48"
    ):
        LLM(model)
    edit_json(
        model / "config.json", quantization_config={"quant_method": "fusedops", "format_version": 2}
    )
    with pytest.raises(ValueError, match=r"config\.json: format_version 2 is not supported"):
        LLM(model)


def test_only_attentions_output_takes_a_launch_to_quantize(tmp_path, kernels):
    save_tiny(tmp_path)
    llm = LLM(tmp_path, device="cpu", quantization="w4a4")
    with counted() as launches:
        tokens = tokens_of(llm.generate([[1, 2]], greedy(1)))
    names = [launch.kernel for launch in launches]
    assert 4 * names.count("quantize_activation_kernel") == names.count("w4a4_gemm_kernel") > 0
    with fusedops.backend("reference"):
        assert tokens == tokens_of(llm.generate([[1, 2]], greedy(1)))
