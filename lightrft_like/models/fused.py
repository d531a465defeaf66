"""RMS norms, gated MLPs and GELUs in fewer passes over memory, with half as much kept for the backward pass.

A module is changed only if it has just given the same result as the formula that replaces it.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, rms_norm, silu

from lightrft_like import kernels
from lightrft_like.models.hooks import forward_replaced
from lightrft_like.models.rotary import fuse_rotation

_GATED = ("gate_proj", "up_proj", "down_proj")


@torch.no_grad()
def fuse(model: nn.Module) -> None:
    for module in model.modules():
        epsilon = getattr(module, "variance_epsilon", None)
        try:
            if isinstance(epsilon, float) and _is_norm(module, epsilon):
                module.forward = partial(_norm, module, epsilon)
            elif all(isinstance(getattr(module, name, None), nn.Module) for name in _GATED) and _is_gated(module):
                module.forward = partial(_gated, module)
            elif "GELU" in type(module).__name__ and _is_gelu(module):
                module.forward = partial(_gelu, module)
            else:
                fuse_rotation(module)
        except (TypeError, ValueError, RuntimeError, IndexError):  # it takes other arguments or shapes
            continue


def _trial(width: int) -> Tensor:
    """Rows from small enough to show an epsilon to large enough to show a clamp."""
    return torch.logspace(-4, 4, 9)[None, :, None] * torch.linspace(-1, 2, width)


def _agree(stock: Any, ours: Tensor) -> bool:
    return isinstance(stock, Tensor) and stock.shape == ours.shape and torch.allclose(stock, ours, 1e-5, 1e-12)


def _is_norm(module: Any, epsilon: float) -> bool:
    if [(name, p.ndim) for name, p in module.named_parameters()] != [("weight", 1)]:
        return False
    states, weight = _trial(len(module.weight)), torch.linspace(0.5, 3, len(module.weight))
    stock = torch.func.functional_call(module, {"weight": weight}, (states,))  # its own may be on the meta device
    return _agree(stock, rms_norm(states, weight.shape, weight, epsilon))


def _is_gated(module: Any) -> bool:
    if {name.partition(".")[0] for name, _ in module.named_parameters()} != set(_GATED):
        return False
    with ExitStack() as stack:
        for name, factor in zip(_GATED, (-1, 2, 3), strict=True):
            stack.enter_context(forward_replaced(getattr(module, name), partial(torch.mul, other=factor)))
        return _agree(module(_trial(8)), _gated(module, _trial(8)))


def _is_gelu(module: Any) -> bool:
    """In fp64, since the tail of some forms is all rounding error in fp32."""
    states = _trial(8).double()
    return not list(module.parameters()) and _agree(module(states), gelu(states, approximate="tanh"))


def _gelu(module: Any, *given: Any, **named: Any) -> Tensor:
    if len(given) == 1 and not named and kernels.serve(*given):
        return kernels.rowwise.activate(kernels.rowwise.GELU, *given)
    return type(module).forward(module, *given, **named)


def _norm(module: Any, epsilon: float, states: Tensor, *others: Any, **named: Any) -> Tensor:
    weight = module.weight
    if not (others or named) and states.dtype == weight.dtype:
        if states.is_cuda:
            return rms_norm(states, weight.shape, weight, epsilon).to(states.dtype)
        if kernels.serve(states, weight):
            return kernels.rowwise.norm(states, weight, epsilon)
    return type(module).forward(module, states, *others, **named)


def _gated(module: Any, states: Tensor) -> Tensor:
    """The projections are still called, so adapters, quantisation and sharding see no change."""
    gate, up = module.gate_proj(states), module.up_proj(states)
    if kernels.serve(gate, up):
        return module.down_proj(kernels.rowwise.activate(kernels.rowwise.SILU, gate, up))
    return module.down_proj(_Gate.apply(gate, up) if torch.is_grad_enabled() else silu(gate).mul_(up))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate = upstream * up
        torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
        return d_gate, silu(gate).mul_(upstream)
