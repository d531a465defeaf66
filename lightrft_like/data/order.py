"""Which row comes when. It is a function of the seed and the position alone, so a resume needs one integer."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np


class Order:
    def __init__(
        self, sources: Sequence[np.ndarray], weights: Sequence[float] | None, seed: int, shuffle: bool
    ) -> None:
        self.sources = list(sources) if weights else [np.concatenate(sources)]
        self.size = sum(map(len, self.sources))
        self.shares = np.array(weights or [1.0]) / sum(weights or [1.0])
        self.seed = seed
        self.shuffle = shuffle
        self._epoch = lru_cache(maxsize=2)(self._make_epoch)

    def take(self, start: int, stop: int) -> list[int]:
        return [int(self._epoch(position // self.size)[position % self.size]) for position in range(start, stop)]

    def _make_epoch(self, number: int) -> np.ndarray:
        """`size` rows, interleaved evenly. Each source goes through all its rows before it repeats one."""
        begins = self._counts_per_source(number * self.size)
        ends = self._counts_per_source((number + 1) * self.size)
        rows = [self._source_rows(index, begins[index], ends[index]) for index in range(len(self.sources))]
        # Each source's rows are spread evenly from 0 to 1, and sorting by that merges the sources.
        times = [(np.arange(len(part)) + 0.5) / max(1, len(part)) for part in rows]
        return np.resize(np.concatenate(rows)[np.argsort(np.concatenate(times), kind="stable")], self.size)

    def _counts_per_source(self, total: int) -> np.ndarray:
        """How many of the first `total` rows come from each source."""
        return np.diff(np.round(np.cumsum(self.shares) * total).astype(int), prepend=0)

    def _source_rows(self, index: int, begin: int, end: int) -> np.ndarray:
        """A slice of the endless sequence that repeats one source, shuffled anew each time."""
        rows = self.sources[index]
        repeats = range(begin // len(rows), max(begin, end - 1) // len(rows) + 1)
        if self.shuffle:
            parts = [np.random.default_rng([self.seed, index, repeat]).permutation(rows) for repeat in repeats]
        else:
            parts = [rows for _ in repeats]
        return np.concatenate(parts)[begin % len(rows) :][: max(0, end - begin)]
