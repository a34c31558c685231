"""Allocates the slots that hold recurrent layers' states, and keeps prefixes' states in spare ones.

A running sequence has a slot of its own, which its steps update in place. So a state enters or
leaves the prefix cache as a copy, which the device makes between two steps.
"""

from collections import OrderedDict
from collections.abc import Iterable

NO_SLOT = -1  # the decode ops skip such a row
SCRATCH_SLOT = 0  # no sequence's: a CUDA graph is tried out on it

StateCopy = tuple[int | None, int]  # from a slot, or from zeros, to a slot


class StatePool:
    """Each slot is a sequence's, free, or holds the state after a prefix until it is needed."""

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self._free = list(reversed(range(SCRATCH_SLOT + 1, num_slots)))
        self._saved: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._copies: list[StateCopy] = []
        # The states that the step being scheduled will compute, and the copies that wait for it.
        self._promised: dict[bytes, int] = {}
        self._later_copies: dict[int, int] = {}  # each target's source

    @property
    def num_free(self) -> int:
        return len(self._free) + len(self._saved)

    def knows(self, prefix: bytes) -> bool:
        """Whether the state after this prefix is saved, or will be after this step."""
        return prefix in self._saved or prefix in self._promised

    def begin_step(self) -> None:
        self._copies += ((source, target) for target, source in self._later_copies.items())
        self._saved.update(self._promised)
        self._later_copies, self._promised = {}, {}

    def take_copies(self) -> list[StateCopy]:
        """Return the copies to make, in this order, before the step that was just scheduled."""
        copies, self._copies = self._copies, []
        return copies

    def start(self, prefix: bytes) -> int:
        """Allocate a slot that holds the state after a known prefix, or zeros after no prefix."""
        if prefix in self._promised:
            slot = self._allocate()
            self._later_copies[slot] = self._promised[prefix]
            return slot
        source = None
        if prefix:
            self._saved.move_to_end(prefix)
            source = self._saved[prefix]
        if (slot := self._allocate()) != source:
            self._copies.append((source, slot))
        return slot

    def is_ready(self, slot: int) -> bool:
        """Whether the step being scheduled finds a started slot filled."""
        return slot not in self._later_copies

    def save(self, slot: int, prefix: bytes) -> None:
        """Keep what this step leaves in `slot` as the state after `prefix`, if there is room."""
        if self.num_free and not self.knows(prefix):
            self._promised[prefix] = self._allocate()
            self._later_copies[self._promised[prefix]] = slot

    def forget(self, prefixes: Iterable[bytes]) -> None:
        """Drop the saved states of these prefixes."""
        self._free += (self._saved.pop(prefix) for prefix in prefixes if prefix in self._saved)

    def release(self, slot: int) -> None:
        """Free a slot. Whatever is queued for it runs before its next owner's state is written."""
        self._later_copies.pop(slot, None)
        self._free.append(slot)

    def _allocate(self) -> int:
        return self._free.pop() if self._free else self._saved.popitem(last=False)[1]
