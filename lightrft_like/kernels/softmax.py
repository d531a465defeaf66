"""A tile of the log-prob head, without temporaries. `models/head.py` says what these compute."""

import math
from typing import Any

from torch import Tensor

from lightrft_like.kernels import LANES
from lightrft_like.kernels.launch import kernel, share
from lightrft_like.kernels.vectors import exp, filled, if_less, largest, load, store, total


@kernel
def _summary(packed: Any) -> None:
    output, projected, offsets, tokens, width, gain = packed[0]
    for token in share(tokens, 1):
        row, peaks, mass, moment = projected + token * width, filled(-math.inf), filled(0), filled(0)
        for column in range(0, width, LANES):
            logits = load(row + column) * gain
            peaks = if_less(peaks, logits, logits, peaks)
        peak = largest(peaks)
        for column in range(0, width, LANES):
            shifted = load(row + column) * gain - peak
            weights = exp(shifted)
            mass, moment = mass + weights, moment + weights * shifted
        own = output + 4 * token
        own[0] = row[offsets[token]] * gain if 0 <= offsets[token] < width else 0
        own[1], own[2], own[3] = peak, total(mass), total(moment)


@kernel
def _gradient(packed: Any) -> None:
    projected, offsets, normalisers, entropies, d_logprobs, d_entropies, tokens, width, gain = packed[0]
    for token in share(tokens, 1):
        row, normaliser, slope = projected + token * width, normalisers[token], -d_entropies[token]
        factor = slope * entropies[token] - d_logprobs[token]
        for column in range(0, width, LANES):
            logprobs = load(row + column) * gain - normaliser
            store(row + column, exp(logprobs) * (logprobs * slope + factor))
        if 0 <= offsets[token] < width:
            row[offsets[token]] += d_logprobs[token]


def summary(projected: Tensor, offsets: Tensor, gain: float) -> Tensor:
    assert offsets.shape == (len(projected), 1)
    output = projected.new_empty(len(projected), 4)
    _summary(output, projected, offsets, *projected.shape, float(gain))
    return output


def gradient(projected: Tensor, offsets: Tensor, gain: float, *per_token: Tensor | None) -> Tensor:
    """It takes the place of `projected`."""
    columns = [projected.new_zeros(len(projected), 1) if own is None else own.contiguous() for own in per_token]
    assert all(own.shape == (len(projected), 1) for own in (offsets, *columns))
    _gradient(projected, offsets, *columns, *projected.shape, float(gain))
    return projected
