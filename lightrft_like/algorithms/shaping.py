"""What happens to rewards before they become credit."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from lightrft_like.config import AlgorithmConfig


class Moments(NamedTuple):
    size: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of the distances to the mean

    def including(self, values: Sequence[float]) -> "Moments":
        if not values:
            return self
        size, mean = self.size + len(values), fmean(values)
        squares = (
            sum((value - mean) ** 2 for value in values) + (mean - self.mean) ** 2 * self.size * len(values) / size
        )
        return Moments(size, self.mean + (mean - self.mean) * len(values) / size, self.squares + squares)

    @property
    def deviation(self) -> float:
        """Unbiased; 1 while all values are equal, so that dividing by it never amplifies round-off."""
        deviation = math.sqrt(self.squares / max(1, self.size - 1))
        return deviation if deviation > 1e-8 else 1.0


def overlong_penalty(length: int, limit: int, config: AlgorithmConfig) -> float:
    """DAPO's: 0 until the buffer begins, then falling evenly."""
    buffer = config.overlong_buffer * limit
    return -config.overlong_penalty * max(0.0, length - (limit - buffer)) / buffer if buffer else 0.0


def normalised(reward: float, moments: Moments, config: AlgorithmConfig) -> tuple[float, float]:
    """The reward, and the factor that any part of it has been given."""
    factor = 1.0 if config.reward_norm == "none" else 1 / moments.deviation
    reward = (reward - moments.mean * (config.reward_norm in ("running", "step"))) * factor
    kept = config.reward_clip / abs(reward) if config.reward_clip and abs(reward) > config.reward_clip else 1.0
    return (reward if kept == 1 else math.copysign(config.reward_clip or 0, reward)), factor * kept
