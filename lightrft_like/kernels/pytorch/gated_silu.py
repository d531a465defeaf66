"""The activation of a gated MLP, which saves two tensors for the backward pass where autograd would save three."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from lightrft_like.kernels.types import Operation


class GatedSilu(Operation):
    """`silu(gate) * up`, both [..., width]."""

    @staticmethod
    def compute(gate: Tensor, up: Tensor) -> Tensor:
        return silu(gate).mul_(up)

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return GatedSilu.compute(gate, up)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate = d_output * up
        torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
        return d_gate, silu(gate).mul_(d_output)
