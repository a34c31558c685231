"""A size past its limit is refused quickly, and before the memory is spent."""

import os
import resource
from pathlib import Path

import pytest

from fusedops import LLM
from tests.checkpoints.loaders import engine, in_transformers, quantize
from tests.engine.tiny import edit_json, save_tiny

pytestmark = pytest.mark.timeout(20)


@pytest.fixture
def folder(tmp_path):
    """A model's folder, and a cap of 256 MiB more than the process has now."""
    save_tiny(tmp_path, "qwen3", num_hidden_layers=1)
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + 2**28, limits[1]))
    yield tmp_path
    resource.setrlimit(resource.RLIMIT_DATA, limits)


def llm(folder):
    return LLM(folder, device="cpu")


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        *((name, 16) for name in ("config.json", "generation_config.json", "hf_quant_config.json")),
        *((name, 64) for name in ("model.safetensors.index.json", "tokenizer.json")),
        ("tokenizer_config.json", 16),
        ("tokenizer.model", 64),
        ("chat_template.jinja", 1),
    ],
)
def test_a_file_of_gigabytes(folder, name, limit):
    (folder / name).touch()
    os.truncate(folder / name, 2**33)  # it is sparse, and takes no room
    for load in (llm, in_transformers, quantize):
        with pytest.raises(ValueError, match=f"{name} is larger than its limit of {limit} MiB"):
            load(folder)


@pytest.mark.parametrize(
    "name", ["num_hidden_layers", "num_labels", "head_dim", "vocab_size", "num_local_experts"]
)
def test_a_setting_of_billions(folder, name):
    for change in ({name: 10**10}, {name: None, "text_config": {name: 10**10}}):
        edit_json(folder / "config.json", layer_types=None, **change)
        for load in (engine, in_transformers, quantize):
            with pytest.raises(ValueError, match=f"{name} is 10000000000, past its limit of"):
                load(folder)


def test_a_rope_table_of_billions_of_positions(folder):
    edit_json(folder / "config.json", max_position_embeddings=10**10)
    with pytest.raises(ValueError, match="max_model_len is 10000000000, past the limit of 8388608"):
        llm(folder)
