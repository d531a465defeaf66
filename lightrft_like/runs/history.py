"""A run's metrics by name, for curves and tests whose size does not grow with the run."""

import math
from array import array
from collections.abc import Iterable

import numpy as np

from lightrft_like.runs.files import Record


def numbers(record: Record) -> dict[str, float]:
    """The metrics of a line that have a value."""
    return {k: v for k, v in record.items() if k != "step" and isinstance(v, int | float) and math.isfinite(v)}


class History:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.step = 0  # the last one logged
        self.columns: dict[str, tuple[array[float], array[float]]] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        self.step = int(record["step"])
        for name, value in numbers(record).items():
            if name not in self.columns:
                self.columns[name] = array("d"), array("d")
            self.columns[name][0].append(self.step)
            self.columns[name][1].append(value)

    def steps(self, name: str) -> np.ndarray:
        return np.array(self.columns[name][0] if name in self.columns else [], dtype=int)

    def values(self, name: str) -> np.ndarray:
        return np.array(self.columns[name][1] if name in self.columns else [])

    def curve(self, name: str, points: int) -> list[list[float]]:
        """[steps, values]. Beyond `points`, each is a mean of neighbouring steps, placed at the last of them."""
        steps, values = self.steps(name), self.values(name)
        edges = np.linspace(0, len(values), min(points, len(values)) + 1).round().astype(int)
        means = np.add.reduceat(values, edges[:-1]) / np.diff(edges)
        return [steps[edges[1:] - 1].tolist(), [float(f"{mean:.4g}") for mean in means]]
