"""The `log_metric` of a user's loss or advantage function."""

from collections import defaultdict
from typing import Any

import torch

from lightrft_like.errors import UserError

SumsAndCounts = dict[str, float]
_SUM = "sum/"
_COUNT = "count/"


class LoggedMeans:
    """It keeps a sum and a count for each name, so that the mean does not depend on how the values were batched."""

    def __init__(self, key: str) -> None:
        """`key` is the setting that names the function."""
        self.key = key
        self._totals: SumsAndCounts = defaultdict(float)

    def add(self, name: str, value: Any, weight: int = 1) -> None:
        """Each element of a tensor or a list counts once. A single number counts `weight` times."""
        try:
            values = torch.as_tensor(value, dtype=torch.float64).detach()
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"{self.key}: log_metric('{name}') takes numbers, not {value!r:.80}") from None
        repeats = weight if values.ndim == 0 else 1
        self._totals[f"{_SUM}{name}"] += values.sum().item() * repeats
        self._totals[f"{_COUNT}{name}"] += values.numel() * repeats

    def take(self) -> SumsAndCounts:
        """What was added since the last call. Those of several ranks can be added up key by key."""
        totals = dict(self._totals)
        self._totals.clear()
        return totals


def logged_means(totals: SumsAndCounts) -> dict[str, float | None]:
    """By name. The mean of no values is None."""
    means = {}
    for name in sorted(key.removeprefix(_SUM) for key in totals if key.startswith(_SUM)):
        count = totals[_COUNT + name]
        means[name] = totals[_SUM + name] / count if count else None
    return means
