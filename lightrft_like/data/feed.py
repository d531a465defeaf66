"""Rows in the run's order, shared among the ranks and loaded ahead of their step."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import numpy as np

from lightrft_like.data.dataset import Dataset, InvalidRow
from lightrft_like.data.order import Order
from lightrft_like.data.types import Group
from lightrft_like.data.validation import ValidatedRows
from lightrft_like.distributed import World

log = logging.getLogger(__name__)


class Loader:
    """Encodes this rank's rows, and prefetches the next ones in a background thread."""

    def __init__(self, dataset: Dataset, world: World) -> None:
        self.dataset = dataset
        self.world = world
        self.dropped = 0  # invalid rows so far, over all ranks
        self._pool = ThreadPoolExecutor(1, "load-ahead")
        self._prefetched: dict[tuple[int, int], Future[Group | InvalidRow]] = {}  # by row and place in the batch

    def load(self, rows: Sequence[int], upcoming: Sequence[int]) -> list[Group]:
        """This rank's share of `rows`. Its share of `upcoming`, a guess at the next call's, loads meanwhile."""
        futures = [
            self._prefetched.pop(key) if key in self._prefetched else self._pool.submit(self._group, *key)
            for key in self._share(rows)
        ]
        for wrong_guess in self._prefetched.values():
            wrong_guess.cancel()
        self._prefetched = {key: self._pool.submit(self._group, *key) for key in self._share(upcoming)}
        loaded = [future.result() for future in futures]
        errors = self.world.concatenate([str(item) for item in loaded if isinstance(item, InvalidRow)])
        if errors and not self.dataset.config.drop_invalid:
            raise InvalidRow(f"{errors[0]}\nReplace the file or set data.drop_invalid, and the run resumes.")
        for error in errors:
            log.warning("Dropped %s", error)
        self.dropped += len(errors)
        return [item for item in loaded if isinstance(item, Group)]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _share(self, rows: Sequence[int]) -> list[tuple[int, int]]:
        return [(row, slot) for slot, row in enumerate(rows) if slot % self.world.size == self.world.rank]

    def _group(self, row: int, slot: int) -> Group | InvalidRow:
        try:
            return self.dataset.group(row, slot)
        except InvalidRow as error:
            return error


def batches_of(dataset: Dataset, rows: Sequence[int], size: int, world: World) -> Iterator[list[Group]]:
    with closing(Loader(dataset, world)) as loader:
        for start in range(0, len(rows), size):
            yield loader.load(rows[start : start + size], rows[start + size : start + 2 * size])


class Feed(Loader):
    def __init__(
        self, dataset: Dataset, validated: ValidatedRows, world: World, seed: int, one_pass: bool = False
    ) -> None:
        """With `one_pass`, the batch in which the first pass ends is cut short there."""
        super().__init__(dataset, world)
        weights = [source.weight for source in dataset.sources if source.weight]
        self.order = Order(validated.rows, weights, seed, dataset.config.shuffle)
        self.one_pass = one_pass
        self.position = 0  # rows drawn so far

    @property
    def pass_ended(self) -> bool:
        """Whether the run makes a single pass, and its last row has just been drawn."""
        return self.one_pass and self.position == self.order.size

    def take(self, count: int, chance: Callable[[int], float] | None = None) -> list[Group]:
        """This rank's share of the next `count` rows. A row is skipped unless it wins a draw at its `chance`."""
        rows, self.position = self._next(self.position, count, chance)
        upcoming, _ = self._next(self.position, count, chance)
        return self.load(rows, upcoming)

    def _next(self, position: int, count: int, chance: Callable[[int], float] | None) -> tuple[list[int], int]:
        rows: list[int] = []
        while len(rows) < count and not (rows and self.one_pass and position == self.order.size):
            (row,) = self.order.take(position, position + 1)
            if chance is None or np.random.default_rng([self.order.seed, position]).random() < chance(row):
                rows.append(row)
            position += 1
        return rows, position
