"""Loads a model's tokenizer, if it has one."""

from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, TokenizersBackend

from fusedops.checkpoints.errors import blame
from fusedops.checkpoints.folder import without_boms

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(folder: Path, hf_config: PreTrainedConfig) -> TokenizersBackend | None:
    # Without a vocabulary transformers makes an empty tokenizer, rather than failing.
    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        return None
    with without_boms(folder) as plain, blame(f"the tokenizer in {folder} can't be read"):
        tokenizer = AutoTokenizer.from_pretrained(plain, config=hf_config, trust_remote_code=False)
        # Incremental decoding needs the tokenizers library, which a few classes don't use.
        if not isinstance(tokenizer, TokenizersBackend):
            tokenizer = TokenizersBackend.from_pretrained(plain)
    return tokenizer
