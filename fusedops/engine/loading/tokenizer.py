"""Loads a model's tokenizer, if it has one."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from fusedops.engine.loading.source import blame

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(folder: Path, transformers_config: Any) -> Any | None:
    # Without a vocabulary transformers makes an empty tokenizer, rather than failing.
    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        return None
    with blame(f"the tokenizer in {folder} can't be read"):
        return AutoTokenizer.from_pretrained(
            folder, config=transformers_config, trust_remote_code=False
        )
