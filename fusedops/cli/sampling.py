"""Joins a command's sampling flags with the model's own settings."""

from functools import partial
from typing import Any

from fusedops.engine.generation import ParamsOrDefaults
from fusedops.engine.llm import LLM, engine_of
from fusedops.engine.params import SamplingParams


class SamplingFlags:
    """The fields of `SamplingParams` that a command sets. The model's fill in the others."""

    def __init__(self, ignores_model: bool, **values: Any) -> None:
        self._ignores_model = ignores_model
        self._values = {name: value for name, value in values.items() if value is not None}
        SamplingParams(**self._values)  # a bad value raises before the model is loaded

    def updated(self, **values: Any) -> "SamplingFlags":
        return SamplingFlags(self._ignores_model, **self._values | values) if values else self

    def for_model(self, llm: LLM) -> ParamsOrDefaults:
        if self._ignores_model:
            return SamplingParams(**self._values)
        return partial(engine_of(llm).generation_config.sampling_params, **self._values)
