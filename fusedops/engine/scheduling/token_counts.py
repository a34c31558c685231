"""Which tokens a sequence holds and how often it generated them, for the sampling penalties."""

from array import array


class TokenCounts:
    """A sequence's distinct tokens, each with the times that it was generated.

    It follows from the sequence's tokens alone, so a preemption or a restart can't change it.
    """

    def __init__(self, prompt_length: int) -> None:
        self.prompt_length = prompt_length
        self._pairs = array("i")
        self._count_index: dict[int, int] = {}  # for each token, where in `_pairs` its count is
        self._num_counted = 0

    def pairs(self, tokens: list[int], end: int) -> "array[int]":
        """Return token, count, token, count... for `tokens[:end]`, reading only what is new."""
        for position in range(self._num_counted, end):
            token = tokens[position]
            if token not in self._count_index:
                self._count_index[token] = len(self._pairs) + 1
                self._pairs.extend((token, 0))
            self._pairs[self._count_index[token]] += position >= self.prompt_length
        self._num_counted = end
        return self._pairs
