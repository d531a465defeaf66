"""Matrix products with few rows. They ask memory for the next weights while they compute, which BLAS does not."""

import torch
from numba import njit
from torch import Tensor
from torch.nn.functional import pad

from lightrft_like.kernels import LANES
from lightrft_like.kernels.launch import kernel, share
from lightrft_like.kernels.vectors import Floats, filled, inlined, load, prefetch, store

Rows = tuple[Floats, int]  # the first row, and the floats from one row to the next


@njit(error_model="numpy")
def multiply(
    output: Rows, left: Rows, step: int, right: Rows, rows: int, depth: int, adds: bool, ahead: Floats
) -> None:
    """[rows, depth] @ [depth, LANES]. `step` parts the columns of `left`. `ahead` is the next operand to come from
    memory, and as large as the larger of these two."""
    row, pace = 0, max(LANES * 6 // (rows + 5) + 1, 6)
    while row < rows:
        rest, into, own = rows - row, (output[0] + row * output[1], output[1]), (left[0] + row * left[1], left[1])
        if rest > 8 or 4 < rest <= 6:
            _tile(into, own, step, right, min(rest, 6), depth, adds, ahead, pace, True)
            row += 6
        else:
            _tile(into, own, step, right, min(rest, 4), depth, adds, ahead, pace, False)
            row += 4
        ahead = ahead + depth * pace


@inlined
def _tile(
    output: Rows,
    left: Rows,
    step: int,
    right: Rows,
    rows: int,
    depth: int,
    adds: bool,
    ahead: Floats,
    pace: int,
    tall: bool,
) -> None:
    """Six sums fill AVX2's registers, and four just keep its multipliers busy. Spare sums repeat the last row."""
    first, apart = left
    last = (rows - 1) * apart
    b, c, d, e, f = min(apart, last), min(2 * apart, last), min(3 * apart, last), min(4 * apart, last), last
    s0 = s1 = s2 = s3 = s4 = s5 = filled(0)
    for index in range(depth):
        column, vector = first + index * step, load(right[0] + index * right[1])
        prefetch(ahead + index * pace)
        s0, s1 = s0 + column[0] * vector, s1 + column[b] * vector
        s2, s3 = s2 + column[c] * vector, s3 + column[d] * vector
        if tall:
            s4, s5 = s4 + column[e] * vector, s5 + column[f] * vector
    for row, vector in ((0, s0), (1, s1), (2, s2), (3, s3), (4, s4), (5, s5)):
        if row < rows:
            place = output[0] + row * output[1]
            store(place, vector + load(place) if adds else vector)


@kernel
def _project(packed: Floats) -> None:
    output, states, panels, rows, count, depth = packed[0]
    for index in share(count, 1):
        panel, into = panels + index * depth * LANES, (output + index * LANES, count * LANES)
        multiply(into, (states, depth), 1, (panel, LANES), rows, depth, False, panel + depth * LANES)


class Projection:
    """`states @ weight.T`, from a copy of the weight that lies in the order in which it is read."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        spare = -self.outputs % LANES
        self.panels = (pad(weight, (0, 0, 0, spare)) if spare else weight).unflatten(0, (-1, LANES)).mT.contiguous()

    def __call__(self, states: Tensor) -> Tensor:
        (*rows, inputs), count = states.shape, self.panels.shape[0]
        assert inputs == self.inputs and states.dtype == torch.float32
        output = states.new_empty((*rows, count * LANES))
        _project(output, states.contiguous(), self.panels, states.numel() // inputs, count, inputs)
        return output if count * LANES == self.outputs else output[..., : self.outputs].contiguous()
