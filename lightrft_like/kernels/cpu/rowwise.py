"""RMS norms and activations, in one pass over memory each way."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightrft_like.kernels.cpu import LANES
from lightrft_like.kernels.cpu.launch import empty_output, kernel, thread_index, thread_range
from lightrft_like.kernels.cpu.vectors import Floats, exp, filled, inlined, load, store, total
from lightrft_like.kernels.types import Operation

# A curve (a, b) is the activation x * sigmoid(a x + b x^3). SiLU and the tanh form of GELU are both of this kind.
Curve = tuple[float, float]
SILU = (1.0, 0.0)
GELU = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@inlined
def _inverse_rms(row: Floats, width: int, epsilon: float) -> float:
    squares = filled(0)
    for column in range(0, width, LANES):
        squares = squares + load(row + column) * load(row + column)
    return 1 / math.sqrt(total(squares) / width + epsilon)


@kernel
def _norm(arguments: Any) -> None:
    output, states, weight, size, width, epsilon = arguments[0]
    for row in thread_range(size, width):
        factor = _inverse_rms(states + row, width, epsilon)
        for column in range(0, width, LANES):
            store(output + row + column, load(states + row + column) * factor * load(weight + column))


@kernel
def _norm_backward(arguments: Any) -> None:
    d_states, d_weights, d_output, states, weight, size, width, epsilon = arguments[0]
    d_weight = d_weights + thread_index() * width
    for row in thread_range(size, width):
        factor = _inverse_rms(states + row, width, epsilon)
        dot = filled(0)
        for column in range(0, width, LANES):
            product = load(d_output + row + column) * load(states + row + column) * factor
            store(d_weight + column, load(d_weight + column) + product)
            dot = dot + product * load(weight + column)
        mean = total(dot) * factor / width
        for column in range(0, width, LANES):
            direct = load(d_output + row + column) * load(weight + column)
            store(d_states + row + column, (direct - load(states + row + column) * mean) * factor)


@kernel
def _activate(arguments: Any) -> None:
    output, states, factors, gated, size, a, b = arguments[0]
    for at in thread_range(size, LANES):
        x = load(states + at)
        active = x / (1 + exp(x * (-a - b * x * x)))
        store(output + at, active * load(factors + at) if gated else active)


@kernel
def _activate_backward(arguments: Any) -> None:
    d_states, d_factors, d_output, states, factors, gated, size, a, b = arguments[0]
    for at in thread_range(size, LANES):
        x = load(states + at)
        sigmoid = 1 / (1 + exp(x * (-a - b * x * x)))
        d_gated = load(d_output + at) * sigmoid
        if gated:
            store(d_factors + at, d_gated * x)
            d_gated = d_gated * load(factors + at)
        store(d_states + at, d_gated * (1 + (1 - sigmoid) * x * (a + 3 * b * x * x)))


class RmsNorm(Operation):
    """Of `states` [..., width], with `weight` [width]."""

    @staticmethod
    def compute(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        assert weight.shape == states.shape[-1:]
        output = empty_output(states)
        _norm(output, states.contiguous(), weight, states.numel(), weight.numel(), epsilon)
        return output

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(states, weight)
        ctx.epsilon = epsilon
        return RmsNorm.compute(states, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = (tensor.contiguous() for tensor in ctx.saved_tensors)
        assert weight.shape == states.shape[-1:]  # ZeRO-3 may have emptied it
        d_states = torch.empty_like(states)
        d_weights = weight.new_zeros(torch.get_num_threads(), len(weight))  # the threads add to separate rows
        _norm_backward(
            d_states, d_weights, d_output.contiguous(), states, weight, states.numel(), len(weight), ctx.epsilon
        )
        return d_states, d_weights.sum(0), None


def _operands(states: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor, int, int]:
    """The activation kernels' arguments `states`, `factors`, `gated` and `size`."""
    states = states.contiguous()
    if factors is None:
        return states, states, 0, states.numel()  # the second pointer is never read
    assert factors.shape == states.shape
    return states, factors.contiguous(), 1, states.numel()


class Activation(Operation):
    """The activation of `states` [..., width], times `factors` of the same shape if they are given."""

    @staticmethod
    def compute(curve: Curve, states: Tensor, factors: Tensor | None) -> Tensor:
        output = empty_output(states)
        _activate(output, *_operands(states, factors), *curve)
        return output

    @staticmethod
    def forward(ctx: Any, curve: Curve, states: Tensor, factors: Tensor | None) -> Tensor:
        ctx.save_for_backward(states, factors)
        ctx.curve = curve
        return Activation.compute(curve, states, factors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        states, factors = ctx.saved_tensors
        d_output = d_output.contiguous()
        d_states = torch.empty_like(d_output)
        d_factors = d_states if factors is None else torch.empty_like(d_output)  # never written without factors
        _activate_backward(d_states, d_factors, d_output, *_operands(states, factors), *ctx.curve)
        return None, d_states, None if factors is None else d_factors
