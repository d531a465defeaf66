"""Learning-rate schedules, as functions of the step, so that a resume has no scheduler state to lose."""

import math

from lightrft_like.config import OptimConfig


def rate_factor(step: int, last_step: int, config: OptimConfig) -> float:
    """The share of the peak rate at `step`, counted from 1. No step runs at a rate of zero."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (last_step - config.warmup_steps)
    if config.schedule == "linear":
        return 1 - progress
    if config.schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0
