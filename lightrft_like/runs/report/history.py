"""A run's metrics by name, in compact arrays, and curves of them with a bounded number of points."""

import bisect
import math
from array import array
from collections.abc import Iterable

import numpy as np

from lightrft_like.runs.files import Record


def numbers(record: Record) -> dict[str, float]:
    """The metrics of a line that have a value."""
    return {
        name: value
        for name, value in record.items()
        if name != "step" and isinstance(value, int | float) and math.isfinite(value)
    }


class History:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.step = 0  # the last one logged
        self.columns: dict[str, tuple[array[float], array[float]]] = {}  # each metric's steps and values
        self.changes: list[tuple[int, list[str]]] = []  # the steps from which user functions ran with other code
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        self.step = int(record["step"])
        if record.get("changed"):
            self.changes.append((self.step, [str(name) for name in record["changed"]]))
        for name, value in numbers(record).items():
            if name not in self.columns:
                self.columns[name] = array("d"), array("d")
            steps, values = self.columns[name]
            steps.append(self.step)
            values.append(value)

    def steps(self, name: str) -> np.ndarray:
        return np.array(self.columns[name][0] if name in self.columns else [], dtype=int)

    def values(self, name: str) -> np.ndarray:
        return np.array(self.columns[name][1] if name in self.columns else [])

    def since(self, step: int) -> "History":
        """The metrics of that step and the later ones."""
        later = History()
        later.step = self.step
        for name, (steps, values) in self.columns.items():
            start = bisect.bisect_left(steps, step)
            later.columns[name] = steps[start:], values[start:]
        return later

    def curve(self, name: str, points: int) -> list[list[float]]:
        """[steps, values]. Beyond `points`, each is a mean of neighbouring steps, placed at the last of them."""
        edges = self._edges(name, points)
        means = np.add.reduceat(self.values(name), edges[:-1]) / np.diff(edges)
        return [self.steps(name)[edges[1:] - 1].tolist(), [float(f"{mean:.4g}") for mean in means]]

    def first_steps(self, name: str, points: int) -> list[int]:
        """For each point of the curve, the first of the steps that it is the mean of."""
        return self.steps(name)[self._edges(name, points)[:-1]].tolist()

    def _edges(self, name: str, points: int) -> np.ndarray:
        """The indices at which the values are cut into at most `points` even bins."""
        count = len(self.columns[name][0])
        return np.linspace(0, count, min(points, count) + 1).round().astype(int)
