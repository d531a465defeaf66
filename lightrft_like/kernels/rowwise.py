"""RMS norms and activations, in one pass over memory each way."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightrft_like.kernels import LANES
from lightrft_like.kernels.launch import blank, kernel, share, thread
from lightrft_like.kernels.vectors import Floats, exp, filled, inlined, load, store, total

# Both are x * sigmoid(a x + b x^3). GELU is the form with tanh.
Curve = tuple[float, float]
SILU, GELU = (1.0, 0.0), (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@inlined
def _inverse_rms(row: Floats, width: int, epsilon: float) -> float:
    squares = filled(0)
    for column in range(0, width, LANES):
        squares = squares + load(row + column) * load(row + column)
    return 1 / math.sqrt(total(squares) / width + epsilon)


@kernel
def _norm(packed: Any) -> None:
    output, states, weight, size, width, epsilon = packed[0]
    for row in share(size, width):
        factor = _inverse_rms(states + row, width, epsilon)
        for column in range(0, width, LANES):
            store(output + row + column, load(states + row + column) * factor * load(weight + column))


@kernel
def _norm_backward(packed: Any) -> None:
    d_states, d_weights, upstream, states, weight, size, width, epsilon = packed[0]
    d_weight = d_weights + thread() * width
    for row in share(size, width):
        factor, along = _inverse_rms(states + row, width, epsilon), filled(0)
        for column in range(0, width, LANES):
            product = load(upstream + row + column) * load(states + row + column) * factor
            store(d_weight + column, load(d_weight + column) + product)
            along = along + product * load(weight + column)
        mean = total(along) * factor / width
        for column in range(0, width, LANES):
            direct = load(upstream + row + column) * load(weight + column)
            store(d_states + row + column, (direct - load(states + row + column) * mean) * factor)


@kernel
def _activate(packed: Any) -> None:
    output, states, factors, gated, size, a, b = packed[0]
    for at in share(size, LANES):
        x = load(states + at)
        active = x / (1 + exp(x * (-a - b * x * x)))
        store(output + at, active * load(factors + at) if gated else active)


@kernel
def _activate_backward(packed: Any) -> None:
    d_states, d_factors, upstream, states, factors, gated, size, a, b = packed[0]
    for at in share(size, LANES):
        x = load(states + at)
        sigmoid = 1 / (1 + exp(x * (-a - b * x * x)))
        passed = load(upstream + at) * sigmoid
        if gated:
            store(d_factors + at, passed * x)
            passed = passed * load(factors + at)
        store(d_states + at, passed * (1 + (1 - sigmoid) * x * (a + 3 * b * x * x)))


def norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (_Norm.apply if torch.is_grad_enabled() else _normed)(states, weight, epsilon)


def _normed(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    assert weight.shape == states.shape[-1:]
    output = blank(states)
    _norm(output, states.contiguous(), weight, states.numel(), weight.numel(), epsilon)
    return output


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(states, weight)
        ctx.epsilon = epsilon
        return _normed(states, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = (tensor.contiguous() for tensor in ctx.saved_tensors)
        assert weight.shape == states.shape[-1:]  # ZeRO-3 may have emptied it
        d_states, d_weights = torch.empty_like(states), weight.new_zeros(torch.get_num_threads(), len(weight))
        _norm_backward(
            d_states, d_weights, upstream.contiguous(), states, weight, states.numel(), len(weight), ctx.epsilon
        )
        return d_states, d_weights.sum(0), None


def activate(curve: Curve, states: Tensor, factors: Tensor | None = None) -> Tensor:
    """The activation of `states`, times `factors`."""
    return (_Activation.apply if torch.is_grad_enabled() else _activated)(curve, states, factors)


def _activated(curve: Curve, states: Tensor, factors: Tensor | None) -> Tensor:
    output = blank(states)
    _activate(output, *_operands(states, factors), *curve)
    return output


def _operands(states: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor, int, int]:
    states = states.contiguous()
    assert factors is None or factors.shape == states.shape
    return states, states if factors is None else factors.contiguous(), int(factors is not None), states.numel()


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, curve: Curve, states: Tensor, factors: Tensor | None) -> Tensor:
        ctx.save_for_backward(states, factors)
        ctx.curve = curve
        return _activated(curve, states, factors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, upstream = ctx.saved_tensors, upstream.contiguous()
        d_states, d_factors = (None if own is None else torch.empty_like(upstream) for own in inputs)
        _activate_backward(
            d_states, d_states if d_factors is None else d_factors, upstream, *_operands(*inputs), *ctx.curve
        )
        return None, d_states, d_factors
