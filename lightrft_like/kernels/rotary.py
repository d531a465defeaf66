"""Rotary positions, in the form that pairs the two halves of a head."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightrft_like.kernels.cpu import LANES
from lightrft_like.kernels.cpu.launch import empty_output, kernel, thread_range
from lightrft_like.kernels.cpu.vectors import load, store


@kernel
def _rotate(arguments: Any) -> None:
    output, states, cos, sin, tokens, heads, dim, back = arguments[0]
    half = dim // 2
    for index in thread_range(tokens * heads, 1):
        for column in range(0, half, LANES):
            at, angle = index * dim + column, index // heads * dim + column
            low, high = load(states + at), load(states + at + half)
            down, up = load(sin + angle), load(sin + angle + half)
            if back:  # the transposed map
                down, up = 0 - up, 0 - down
            store(output + at, low * load(cos + angle) - high * down)
            store(output + at + half, high * load(cos + angle + half) + low * up)


def fits(states: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """[rows, heads, tokens, dim], and fixed angles as [rows, tokens, dim]."""
    shape = states.shape
    matching = len(shape) == 4 and cos.shape == sin.shape == (shape[0], *shape[2:])
    return matching and not (shape[3] % (2 * LANES) or cos.requires_grad or sin.requires_grad)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Only what `fits`."""
    return (_Rotation.apply if torch.is_grad_enabled() else _rotated)(states.transpose(1, 2), cos, sin).transpose(1, 2)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, back: int = 0) -> Tensor:
    (rows, tokens, heads, dim), output = states.shape, empty_output(states)
    _rotate(output, states.contiguous(), cos.contiguous(), sin.contiguous(), rows * tokens, heads, dim, back)
    return output


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(states, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(d_output, cos, sin, 1), None, None
