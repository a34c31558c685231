"""Matches a checkpoint's names with a transformers model's, and accounts for both sides."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from fusedops.checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint
from fusedops.checkpoints.settings import read_settings

_LAST_INDEX = re.compile(r"^(.*)\.\d+\.")
_LM_HEAD = r"(^|\.)(lm_head|embed_out)\."
_TOWERS = r"^(model\.)?(vision_model|vision_tower|visual|multi_modal_projector)\."


def native_renamings(model: Any) -> list[WeightRenaming]:
    """Our folders name the router, the experts and their biases alike in every family."""
    for name, module in model.named_modules():
        if hasattr(module, "is_concatenated"):
            parent = model.get_submodule(name.rpartition(".")[0])
            block, router = name.split(".")[-2], "gate" if hasattr(parent, "gate") else "router"
            renamed = {r"mlp\.gate\.": f"{block}.{router}.", r"mlp\.experts\.": f"{block}.experts."}
            for projection in ("gate_up_proj", "down_proj"):
                renamed[rf"experts\.{projection}\.bias"] = f"experts.{projection}_bias"
            return [WeightRenaming(old, new) for old, new in renamed.items()]
    return []


class StoredNames:
    """Follows the renamings that transformers applies as it loads, and then `extra`."""

    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        key_mapping: Mapping[str, str] | None,
        extra: list[WeightRenaming],
    ) -> None:
        self._model, self._checkpoint = model, checkpoint
        transforms = [*get_model_conversion_mapping(model, key_mapping), *extra]
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self.renamed: set[str] = set()  # the model's tensors that are stored under another name
        self._stored: dict[str, str] = {}
        self._float_state = model.state_dict()  # on the meta device, before any layer is replaced
        self._made: dict[str, Tensor] = {}  # by the last conversion, and not yet read
        modules = {name for name, _ in model.named_modules() if name}
        for stored in sorted({name.rpartition(".")[0] for name in checkpoint}):
            self._stored.setdefault(self._module_in_model(stored, modules), stored)
        for name, stored in list(self._stored.items()):  # and their parents, as far as they match
            while "." in name and stored.endswith(name[name.rindex(".") :]):
                name, stored = name.rpartition(".")[0], stored.rpartition(".")[0]
                self._stored.setdefault(name, stored)

    def stored(self, name: str) -> str:
        """Return the checkpoint's name for a module, or where it would be if there were one."""
        if name in self._stored or "." not in name:
            return self._stored.get(name, name)
        parent, _, own = name.rpartition(".")
        return f"{self.stored(parent)}.{own}"

    def made_with(self, name: str) -> list[str]:
        """Return the model's tensors that come from the same stored ones, this one among them."""
        stored = self._sources.get(name)
        return self._targets(stored[0], self._float_state)[0] if stored else [name]

    def read(self, name: str) -> Tensor:
        """Return one of the model's float tensors, converted as transformers would load it."""
        checkpoint, shape = self._checkpoint, self._float_state[name].shape
        if not (stored := self._sources.get(name)):
            checkpoint.fail(self.stored(name), "is missing from the checkpoint")
        if not self._targets(stored[0], self._float_state)[1]:
            return checkpoint.read(stored[0], *shape)
        if name not in self._made:
            self._made = self._convert(stored)
        if (tensor := self._made.pop(name)).shape != shape:
            raise checkpoint.error(
                stored[0],
                f"the tensors for {name} make up the shape {list(tensor.shape)}, "
                f"and config.json implies {list(shape)}",
            )
        return tensor

    @functools.cached_property
    def _sources(self) -> dict[str, list[str]]:
        """For each of the model's tensors, the stored ones that go into it."""
        sources = defaultdict(list)
        for stored in sorted(self._checkpoint.unused, key=dot_natural_key):
            for name in self._targets(stored, self._float_state)[0]:
                sources[name].append(stored)
        return dict(sources)

    def _convert(self, stored: list[str]) -> dict[str, Tensor]:
        checkpoint, model, by_pattern = self._checkpoint, self._model, defaultdict(list)
        for each in stored:
            name, pattern = self._renamed(each, self._float_state)
            by_pattern[pattern].append(each)
        converter = copy.deepcopy(next(c for c in self._converters if pattern in c.source_patterns))
        for pattern, keys in by_pattern.items():
            for index, key in enumerate(keys):
                # transformers would stack whichever experts there are, whatever their numbers.
                numbered = _LAST_INDEX.sub(rf"\1.{index}.", key)
                if "*" in pattern and numbered not in checkpoint:
                    checkpoint.fail(numbered, "is missing from the checkpoint")
                tensor = checkpoint.read(key, *checkpoint.read_unchecked(key).shape)
                converter.add_tensor(name, key, pattern, tensor)
        try:
            made = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, LookupError, ValueError) as error:
            raise checkpoint.error(
                stored[0], f"its tensors don't make up {name}: {error}"
            ) from None
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    def _renamed(self, stored: str, state: Mapping[str, Tensor]) -> tuple[str, Any]:
        """Return the first tensor that a stored one goes into, and its converter's pattern."""
        prefix = self._model.base_model_prefix
        return rename_source_key(stored, self._renamings, self._converters, prefix, state)

    def check_the_rest(self, filled: Collection[str]) -> None:
        """Refuse a tensor that transformers would drop, or a weight that it would make up.

        Under a quantizer it would also take any shape, and FP8 without its scales for floats.
        `filled` names the model's tensors whose stored ones have been read already.
        """
        model, checkpoint, found = self._model, self._checkpoint, set(filled)
        state, converted = model.state_dict(), set[str]()
        omitted = [*(model._keys_to_ignore_on_load_unexpected or ()), r"(^|\.)position_ids$"]
        if model.get_output_embeddings() is None:
            omitted.append(_LM_HEAD)
        # transformers' causal LM for Llama 4 or Mllama is the text model alone.
        if checkpoint.folder and "vision_config" not in model.config:
            omitted += [_TOWERS] if "vision_config" in read_settings(checkpoint.folder) else []
        for stored in sorted(checkpoint.unused):
            targets, is_converted = self._targets(stored, state)
            if (name := targets[0]) not in state:
                if _matches(omitted, name):
                    checkpoint.unused.discard(stored)
            elif name not in found or (is_converted and name in converted):
                shape = (checkpoint.read_unchecked(stored) if is_converted else state[name]).shape
                dtypes = FLOAT_DTYPES if state[name].is_floating_point() else [state[name].dtype]
                checkpoint.read(stored, *shape, dtypes=dtypes)
                found.update(targets)
                converted.update(targets if is_converted else ())
        for pair in model.all_tied_weights_keys.items():
            found.update(pair if found.intersection(pair) else ())
        for name in state:
            if name not in found and not self._may_be_missing(name):
                checkpoint.fail(self.stored(name), "is missing from the checkpoint")
        checkpoint.check_all_used()
        for stored in checkpoint:
            self.renamed.update(set(self._targets(stored, state)[0]) - {stored})

    def _module_in_model(self, stored: str, modules: Collection[str]) -> str:
        """The model has no module for a fused projection or one expert, but has their ancestors."""
        prefix = f"{self._model.base_model_prefix}."
        name = rename_source_key(f"{stored}.weight", self._renamings, [])[0].removesuffix(".weight")
        choices = name, name.removeprefix(prefix), prefix + name, stored
        ancestors = ((each, each.rsplit(".", up)[0]) for up in range(3) for each in choices)
        return next((each for each, ancestor in ancestors if ancestor in modules), name)

    def _targets(self, stored: str, state: Mapping[str, Tensor]) -> tuple[list[str], bool]:
        """Return the model's tensors that a stored one goes into, and whether it changes shape."""
        name, pattern = self._renamed(stored, state)
        if name not in state and stored in state:
            return [stored], False
        for converter in self._converters:
            if pattern in converter.source_patterns:
                first = converter.target_patterns[0]
                return [name.replace(first, each) for each in converter.target_patterns], True
        return [name], False

    def _may_be_missing(self, name: str) -> bool:
        """A model for another task than the checkpoint's, such as a classifier, has a new head."""
        model = self._model
        if _matches(model._keys_to_ignore_on_load_missing or (), name):
            return True
        is_head = model.base_model is not model and not name.startswith(model.base_model_prefix)
        is_other_task = type(model).__name__ not in (model.config.architectures or ())
        return is_head and is_other_task and model.get_output_embeddings() is None


def _matches(patterns: Collection[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
