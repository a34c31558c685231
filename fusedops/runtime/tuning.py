"""Config lookup: the user's table, then the shipped one, then the rule. Nothing is timed here."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from fusedops.runtime.tables import tables_for

Config = TypeVar("Config")

TUNABLES: dict[str, "Tunable[Any]"] = {}


class Lookup(NamedTuple):
    """One kernel's shape class on one card. `key` ends with the card's `DeviceFacts`."""

    kernel: str
    key: tuple[Any, ...]

    @property
    def shape_class(self) -> str:
        pairs = zip(TUNABLES[self.kernel].key_names, self.key[:-1], strict=True)
        return " ".join(f"{name}={value}" for name, value in pairs)

    def candidates(self) -> list[Any]:
        """The rule's config, then the others."""
        tunable = TUNABLES[self.kernel]
        return list(dict.fromkeys([tunable.rule(*self.key), *tunable.alternatives(*self.key)]))


class Tunable(Generic[Config]):
    """A rule from (shape class..., facts) to a frozen dataclass, which a tuned table can override.

    Users' tables hold this name, the rule's parameter names and the config's fields, so renaming
    one needs a migration in tables.py. Candidates and fields may be deleted freely: an entry that
    names one is passed over. A new field needs a default.
    """

    def __init__(
        self, name: str, rule: Callable[..., Config], alternatives: Callable[..., Iterable[Config]]
    ) -> None:
        self.name, self.rule, self.alternatives = name, rule, alternatives
        *self.key_names, _facts = inspect.signature(rule).parameters
        self.chosen: dict[tuple[Any, ...], Config] = {}
        self.fallbacks = 0
        TUNABLES[name] = self

    def __call__(self, *key: Any) -> Config:
        if key not in self.chosen:
            self.chosen[key] = self._choose(Lookup(self.name, key))
        return self.chosen[key]

    def fall_back(self, *key: Any) -> Config:
        """Return the rule's config, for a call that the chosen one can't take."""
        self.fallbacks += 1
        return self.rule(*key)

    def match(self, lookup: Lookup, fields: dict[str, Any]) -> Config | None:
        """The config that a table's entry names, if it is known to be right and to fit the card.

        Those are the candidates, and any of them with a shallower pipeline.
        """
        candidates = lookup.candidates()
        shallower = [
            dataclasses.replace(config, num_stages=stages)
            for config in candidates
            for stages in range(1, getattr(config, "num_stages", 1))
        ]
        # A deleted field doesn't matter to an entry that had it switched off.
        known = vars(candidates[0])
        wanted = {name: value for name, value in fields.items() if value or name in known}
        for config in candidates + shallower:
            if all(getattr(config, name, None) == value for name, value in wanted.items()):
                return config
        return None

    def _choose(self, lookup: Lookup) -> Config:
        for table in tables_for(lookup.key[-1].name):
            fields = table.entries.get(self.name, {}).get(lookup.shape_class)
            if fields and (config := self.match(lookup, fields)):
                return config
        return self.rule(*lookup.key)


def forget_choices() -> None:
    """Read the tables again at the next call."""
    tables_for.cache_clear()
    _forget_lookups()


def _forget_lookups() -> None:
    for tunable in TUNABLES.values():
        tunable.chosen.clear()


def lookups_of(call: Callable[[], Any]) -> list[Lookup]:
    """Run `call`, and say which configs it asked for."""
    _forget_lookups()
    call()
    return [Lookup(name, key) for name, tunable in TUNABLES.items() for key in tunable.chosen]


@contextlib.contextmanager
def forced(lookup: Lookup, config: Any) -> Iterator[None]:
    """Use `config` for this shape class inside the block."""
    chosen = TUNABLES[lookup.kernel].chosen
    chosen[lookup.key] = config
    try:
        yield
    finally:
        chosen.pop(lookup.key, None)
