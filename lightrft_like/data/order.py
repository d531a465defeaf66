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
        self.seed, self.shuffle = seed, shuffle
        self._pass = lru_cache(maxsize=2)(self._make_pass)

    def take(self, start: int, stop: int) -> list[int]:
        return [int(self._pass(position // self.size)[position % self.size]) for position in range(start, stop)]

    def _make_pass(self, number: int) -> np.ndarray:
        """`size` rows, interleaved evenly. Each source goes through all its rows before it repeats one."""
        begins, ends = (self._drawn(passes * self.size) for passes in (number, number + 1))
        rows = [self._stream(index, begins[index], ends[index]) for index in range(len(self.sources))]
        times = [(np.arange(len(part)) + 0.5) / max(1, len(part)) for part in rows]
        return np.resize(np.concatenate(rows)[np.argsort(np.concatenate(times), kind="stable")], self.size)

    def _drawn(self, total: int) -> np.ndarray:
        """How many of the first `total` rows come from each source."""
        return np.diff(np.round(np.cumsum(self.shares) * total).astype(int), prepend=0)

    def _stream(self, index: int, begin: int, end: int) -> np.ndarray:
        rows = self.sources[index]
        laps = range(begin // len(rows), max(begin, end - 1) // len(rows) + 1)
        if self.shuffle:
            parts = [np.random.default_rng([self.seed, index, lap]).permutation(rows) for lap in laps]
        else:
            parts = [rows for _ in laps]
        return np.concatenate(parts)[begin % len(rows) :][: max(0, end - begin)]
