"""The report that `patch` returns."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class PatchReport:
    """The modules that `patch` replaced and those it left alone, by their names in the model."""

    replaced: dict[str, str] = field(default_factory=dict)  # the kind, as `patch` names it
    left: dict[str, str] = field(default_factory=dict)  # the reason

    def __str__(self) -> str:
        counts = ", ".join(f"{kind} {n}" for kind, n in Counter(self.replaced.values()).items())
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.left.items():
            by_reason.setdefault(reason, []).append(name)
        left = [f"left {abbreviate(names)}: {reason}" for reason, names in by_reason.items()]
        return "\n".join([f"replaced: {counts or 'nothing'}", *left])


def abbreviate(names: list[str], shown: int = 1) -> str:
    """List the first names, and count the rest."""
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
