"""Reads a model's end tokens and default sampling parameters."""

from pathlib import Path
from typing import Any

from fusedops.checkpoints.errors import blame, require
from fusedops.checkpoints.folder import read_json
from fusedops.engine.params import SamplingParams

# From the file's name for a setting to that of `SamplingParams`.
_APPLIED = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
}
# The other settings that change transformers' tokens, each with the value that turns it off.
_REFUSED = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), None),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers", "max_time"), None),
}
_REFUSED_UNLESS_GREEDY = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


class GenerationConfig:
    """generation_config.json, or as in transformers, config.json if there is none."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "generation_config.json"
        if not self._path.exists():
            self._path = folder / "config.json"
        settings = read_json(self._path).items()
        self._settings = {k: _int_if_whole(v) for k, v in settings if v not in (None, [], {})}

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

    def sampling_params(self, prompt_length: int | None = None, **chosen: Any) -> SamplingParams:
        """Return the model's defaults, or refuse those that can't be applied.

        Args:
            prompt_length: for `max_length` and `min_length`, which count the prompt.
            chosen: fields of `SamplingParams` that take the place of the model's.
        """
        settings = self._settings
        options = {ours: settings[name] for name, ours in _APPLIED.items() if name in settings}
        with blame(str(self._path)):
            require("do_sample", settings.get("do_sample", True), (True, False))
            if not settings.get("do_sample", True):
                options["temperature"] = 0
            options |= chosen
            self._refuse_the_rest(is_greedy=options.get("temperature") == 0)
            if prompt_length is not None:
                options = self._lengths_after(prompt_length, options) | options
            options.setdefault("max_tokens", max(16, options.get("min_tokens", 0)))
            if "min_tokens" in options and options["max_tokens"] is not None:
                # As in transformers, the upper limit wins.
                options["min_tokens"] = min(options["min_tokens"], options["max_tokens"])
            return SamplingParams(**options)

    def _refuse_the_rest(self, is_greedy: bool) -> None:
        refused = _REFUSED if is_greedy else _REFUSED | _REFUSED_UNLESS_GREEDY
        if names := [name for name, off in refused.items() if self._settings.get(name, off) != off]:
            raise ValueError(
                f"it sets {', '.join(names)}, which the engine can't apply. To go without the "
                "file's settings, pass SamplingParams, or --ignore-generation-config to a command"
            )

    def _lengths_after(self, prompt_length: int, options: dict[str, Any]) -> dict[str, int]:
        lengths = {"min_tokens": max(self._settings.get("min_length", 0) - prompt_length, 0)}
        if (longest := self._settings.get("max_length")) and "max_tokens" not in options:
            if longest <= prompt_length:
                raise ValueError(
                    f"max_length is {longest}, and the prompt has {prompt_length} tokens: "
                    "pass SamplingParams with max_tokens"
                )
            lengths["max_tokens"] = longest - prompt_length
        return lengths


def _int_if_whole(value: object) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
