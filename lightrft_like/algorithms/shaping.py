"""Reward shaping: the length penalty, normalisation and clipping that come before advantages."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from lightrft_like.config import AlgorithmConfig


class Moments(NamedTuple):
    """The running mean and variance of some numbers."""

    size: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of the squared distances to the mean

    def including(self, values: Sequence[float]) -> "Moments":
        """The moments of the numbers so far and of `values` together."""
        if not values:
            return self
        size = self.size + len(values)
        new_mean = fmean(values)
        shift = new_mean - self.mean
        squares_within = sum((value - new_mean) ** 2 for value in values)
        squares_between = shift**2 * self.size * len(values) / size
        return Moments(size, self.mean + shift * len(values) / size, self.squares + (squares_within + squares_between))

    @property
    def deviation(self) -> float:
        """Unbiased. It is 1 while all values are equal, so that dividing by it never amplifies round-off."""
        deviation = math.sqrt(self.squares / max(1, self.size - 1))
        return deviation if deviation > 1e-8 else 1.0


def overlong_penalty(length: int, max_new_tokens: int, config: AlgorithmConfig) -> float:
    """DAPO's penalty, which is 0 up to the buffer at the end of `max_new_tokens`, and then falls linearly."""
    buffer = config.overlong_buffer * max_new_tokens
    if not buffer:
        return 0.0
    tokens_in_buffer = max(0.0, length - (max_new_tokens - buffer))
    return -config.overlong_penalty * tokens_in_buffer / buffer


def normalised(reward: float, moments: Moments, config: AlgorithmConfig) -> tuple[float, float]:
    """The reward after `reward_norm` and `reward_clip`, and the factor by which its per-token parts are scaled."""
    if config.reward_norm in ("running", "step"):
        reward -= moments.mean
    scale = 1.0 if config.reward_norm == "none" else 1 / moments.deviation
    reward *= scale
    if config.reward_clip and abs(reward) > config.reward_clip:
        return math.copysign(config.reward_clip, reward), scale * (config.reward_clip / abs(reward))
    return reward, scale
