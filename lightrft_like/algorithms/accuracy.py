"""Estimates from questions that were each answered once or several times."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)


def share_interval(shares: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of each question's share of right samples.

    Samples of one question are not independent, so this is Wilson's interval for as many 0-or-1 questions as would
    be equally precise: with one sample each, their real number. The precision is judged with z^2/2 questions added at
    0 and as many at 1, as by Agresti and Coull, so that a few questions which happen to agree do not narrow it.
    """
    count = len(shares)
    mean = fmean(shares)
    added = _Z**2 / 2
    adjusted_mean = (sum(shares) + added) / (count + 2 * added)
    adjusted_variance = (sum(share**2 for share in shares) + added) / (count + 2 * added) - adjusted_mean**2
    effective_count = count * adjusted_mean * (1 - adjusted_mean) / adjusted_variance

    centre = mean + _Z**2 / (2 * effective_count)
    half_width = _Z * math.sqrt(mean * (1 - mean) / effective_count + _Z**2 / (4 * effective_count**2))
    scale = 1 + _Z**2 / effective_count
    # At the ends the formula gives exactly 0 and 1, but for rounding.
    low = (centre - half_width) / scale if mean > 0 else 0.0
    high = (centre + half_width) / scale if mean < 1 else 1.0
    return low, high


def mean_interval(means: Sequence[float]) -> tuple[float, float] | None:
    """The normal 95% interval, for rewards on any scale."""
    if len(means) < 2:
        return None
    half = _Z * stdev(means) / math.sqrt(len(means))
    return fmean(means) - half, fmean(means) + half


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one. It is unbiased."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)
