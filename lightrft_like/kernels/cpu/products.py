"""Matrix products with few rows. They prefetch the next weights while they compute, which BLAS does not."""

from typing import Any

import torch
from numba import njit
from torch import Tensor
from torch.nn.functional import pad

from lightrft_like.kernels.cpu import LANES
from lightrft_like.kernels.cpu.launch import kernel, thread_range
from lightrft_like.kernels.cpu.vectors import Floats, filled, inlined, load, prefetch, store

Matrix = tuple[Floats, int]  # a pointer to the first row, and the stride between rows


@njit(error_model="numpy")
def multiply(
    output: Matrix, left: Matrix, left_step: int, right: Matrix, rows: int, depth: int, adds: bool, upcoming: Floats
) -> None:
    """Stores `left` [rows, depth] @ `right` [depth, LANES] in `output` [rows, LANES], or with `adds`, adds it.

    `left_step` is the stride between the columns of `left`. `upcoming` is the operand of the next product, which is
    prefetched meanwhile. It is taken to be as large as the larger operand of this one.
    """
    pace = max(LANES * 6 // (rows + 5) + 1, 6)  # floats to prefetch per step, spread over all tiles
    row = 0
    while row < rows:
        remaining = rows - row
        output_tile = output[0] + row * output[1], output[1]
        left_tile = left[0] + row * left[1], left[1]
        # Tiles have six rows, unless the rest fits one or two tiles of four better.
        if remaining > 8 or 4 < remaining <= 6:
            _tile(output_tile, left_tile, left_step, right, min(remaining, 6), depth, adds, upcoming, pace, True)
            row += 6
        else:
            _tile(output_tile, left_tile, left_step, right, min(remaining, 4), depth, adds, upcoming, pace, False)
            row += 4
        upcoming = upcoming + depth * pace


@inlined
def _tile(
    output: Matrix,
    left: Matrix,
    left_step: int,
    right: Matrix,
    rows: int,
    depth: int,
    adds: bool,
    upcoming: Floats,
    pace: int,
    six_rows: bool,
) -> None:
    """Keeps a sum per row in registers. Six sums fill AVX2's registers, and four just keep its multipliers busy."""
    first_row, stride = left
    # The offsets of the rows. If there are fewer rows than sums, the spare sums repeat the last row.
    last = (rows - 1) * stride
    row1, row2, row3, row4 = min(stride, last), min(2 * stride, last), min(3 * stride, last), min(4 * stride, last)
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = filled(0)
    for index in range(depth):
        column = first_row + index * left_step
        vector = load(right[0] + index * right[1])
        prefetch(upcoming + index * pace)
        sum0 = sum0 + column[0] * vector
        sum1 = sum1 + column[row1] * vector
        sum2 = sum2 + column[row2] * vector
        sum3 = sum3 + column[row3] * vector
        if six_rows:
            sum4 = sum4 + column[row4] * vector
            sum5 = sum5 + column[last] * vector
    for row, vector in ((0, sum0), (1, sum1), (2, sum2), (3, sum3), (4, sum4), (5, sum5)):
        if row < rows:
            target = output[0] + row * output[1]
            store(target, vector + load(target) if adds else vector)


@kernel
def _project(arguments: Any) -> None:
    output, states, panels, rows, panel_count, depth = arguments[0]
    for index in thread_range(panel_count, 1):
        panel = panels + index * depth * LANES
        columns = output + index * LANES, panel_count * LANES
        multiply(columns, (states, depth), 1, (panel, LANES), rows, depth, False, panel + depth * LANES)


class PackedLinear:
    """`states @ weight.T`, from a copy of the weight that lies in memory in the order in which it is read."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        padding = -self.outputs % LANES
        if padding:
            weight = pad(weight, (0, 0, 0, padding))
        self.panels = weight.unflatten(0, (-1, LANES)).mT.contiguous()  # [outputs / LANES, inputs, LANES]

    def __call__(self, states: Tensor) -> Tensor:
        """[..., inputs] -> [..., outputs]"""
        *rows, inputs = states.shape
        assert inputs == self.inputs and states.dtype == torch.float32
        panel_count = self.panels.shape[0]
        output = states.new_empty((*rows, panel_count * LANES))
        _project(output, states.contiguous(), self.panels, states.numel() // inputs, panel_count, inputs)
        return output if panel_count * LANES == self.outputs else output[..., : self.outputs].contiguous()
