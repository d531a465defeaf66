"""The softmax over one tile of the vocabulary, without temporaries. `pytorch/softmax.py` describes the functions."""

import math
from typing import Any

import torch
from torch import Tensor

from lightrft_like.kernels.cpu import LANES
from lightrft_like.kernels.cpu.launch import kernel, thread_range
from lightrft_like.kernels.cpu.vectors import exp, filled, if_less, largest, load, store, total
from lightrft_like.kernels.types import HeadShape


@kernel
def _summary(arguments: Any) -> None:
    output, projected, targets, tokens, width, logit_scale = arguments[0]
    for token in thread_range(tokens, 1):
        row = projected + token * width
        peaks = filled(-math.inf)
        for column in range(0, width, LANES):
            logits = load(row + column) * logit_scale
            peaks = if_less(peaks, logits, logits, peaks)
        peak = largest(peaks)
        mass = moment = filled(0)
        for column in range(0, width, LANES):
            shifted = load(row + column) * logit_scale - peak
            weights = exp(shifted)
            mass = mass + weights
            moment = moment + weights * shifted
        result = output + 4 * token
        result[0] = row[targets[token]] * logit_scale if 0 <= targets[token] < width else 0
        result[1] = peak
        result[2] = total(mass)
        result[3] = total(moment)


@kernel
def _gradient(arguments: Any) -> None:
    projected, targets, logsumexps, entropies, d_logprobs, d_entropies, tokens, width, logit_scale = arguments[0]
    for token in thread_range(tokens, 1):
        row = projected + token * width
        logsumexp = logsumexps[token]
        slope = -d_entropies[token]
        factor = slope * entropies[token] - d_logprobs[token]
        for column in range(0, width, LANES):
            logprobs = load(row + column) * logit_scale - logsumexp
            store(row + column, exp(logprobs) * (logprobs * slope + factor))
        if 0 <= targets[token] < width:
            row[targets[token]] += d_logprobs[token]


def summary(projected: Tensor, targets: Tensor, shape: HeadShape, temperature: float) -> Tensor:
    assert targets.shape == (len(projected), 1) and not shape.softcap
    output = projected.new_empty(len(projected), 4)
    _summary(output, projected, targets, *projected.shape, float(shape.scale / temperature))
    return output


def gradient(
    projected: Tensor,
    targets: Tensor,
    shape: HeadShape,
    temperature: float,
    logsumexp: Tensor,
    entropy: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
) -> Tensor:
    """Overwrites `projected` with its gradient."""
    if d_entropy is None:
        d_entropy = torch.zeros_like(entropy)
    per_token = [tensor.contiguous() for tensor in (targets, logsumexp, entropy, d_logprobs, d_entropy)]
    assert all(tensor.shape == (len(projected), 1) for tensor in per_token) and not shape.softcap
    _gradient(projected, *per_token, *projected.shape, float(shape.scale / temperature))
    return projected
