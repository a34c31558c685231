"""Reads a model's end tokens and default sampling parameters."""

import warnings
from pathlib import Path
from typing import Any

from fusedops.checkpoints.errors import blame
from fusedops.checkpoints.folder import read_json
from fusedops.engine.params import SamplingParams

# From transformers' name to that of `SamplingParams`.
_SUPPORTED = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
# Settings that change which tokens transformers picks, each with the value that turns it off.
_UNSUPPORTED = {
    **dict.fromkeys(("repetition_penalty", "typical_p", "num_beams", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_length"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "penalty_alpha", "top_h"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), None),
    **dict.fromkeys(("encoder_repetition_penalty", "num_return_sequences"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers", "max_time"), None),
}


class GenerationConfig:
    """generation_config.json, or as in transformers, config.json if there is none."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "generation_config.json"
        if not self._path.exists():
            self._path = folder / "config.json"
        settings = read_json(self._path).items()
        self._settings = {name: _int_if_whole(v) for name, v in settings if v not in (None, [])}

    def end_tokens(self, *others: int | list[int] | None) -> frozenset[int]:
        """Return every token that this file or `others` name as `eos_token_id`."""
        tokens = set[int]()
        for entry in (self._settings.get("eos_token_id"), *others):
            for token in map(_int_if_whole, entry if isinstance(entry, list) else [entry]):
                if type(token) is int:
                    tokens.add(token)
                elif token is not None:
                    raise ValueError(
                        f"{self._path}: eos_token_id is {entry!r}, expected token ids as integers"
                    )
        return frozenset(tokens)

    def sampling_params(self) -> SamplingParams:
        """Return the model's defaults, with a warning that names any that can't be applied."""
        settings = self._settings
        if unmet := [name for name, off in _UNSUPPORTED.items() if settings.get(name, off) != off]:
            warnings.warn(
                f"{self._path} sets {', '.join(unmet)}, which the engine does not apply: "
                "pass SamplingParams to choose without this warning",
                stacklevel=3,
            )
        options = {ours: settings[name] for name, ours in _SUPPORTED.items() if name in settings}
        if settings.get("do_sample") is False:
            options["temperature"] = 0
        with blame(str(self._path)):
            options.setdefault("max_tokens", max(16, options.get("min_tokens", 0)))
            return SamplingParams(**options)


def _int_if_whole(value: object) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
