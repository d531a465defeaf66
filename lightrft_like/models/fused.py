"""Sends a model's RMS norms, gated MLPs and GELUs to `kernels`, which take fewer passes over memory.

Modules are recognised by what they compute: one is changed only if, on a trial input, it gives the same result as the
formula that replaces it. Its class is never changed.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, rms_norm, silu

from lightrft_like import kernels
from lightrft_like.models.hooks import forward_replaced

_GATED_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@torch.no_grad()
def fuse(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """`device` and `dtype` are those that the model will compute with. Where no kernel helps, a module stays stock."""
    for module in model.modules():
        try:
            if kernels.has_rms_norm(device) and _is_rms_norm(module):
                module.forward = partial(_rms_norm, module, module.forward)
            elif _is_gated_mlp(module):
                module.forward = partial(_gated_mlp, module)
            elif kernels.has_gelu(device, dtype) and _is_gelu(module):
                module.forward = partial(_gelu, module.forward)
        except (TypeError, ValueError, RuntimeError, IndexError):  # it takes other arguments or shapes than the trial's
            continue


def _trial_input(width: int) -> Tensor:
    """[1, 9, width], with rows from small enough to show an epsilon to large enough to show a clamp."""
    return torch.logspace(-4, 4, 9)[None, :, None] * torch.linspace(-1, 2, width)


def _agree(stock: Any, formula: Tensor) -> bool:
    if not isinstance(stock, Tensor) or stock.shape != formula.shape:
        return False
    return torch.allclose(stock, formula, rtol=1e-5, atol=1e-12)


def _is_rms_norm(module: Any) -> bool:
    epsilon = getattr(module, "variance_epsilon", None)
    if not isinstance(epsilon, float):
        return False
    if [(name, parameter.ndim) for name, parameter in module.named_parameters()] != [("weight", 1)]:
        return False
    states = _trial_input(len(module.weight))
    weight = torch.linspace(0.5, 3, len(module.weight))  # the module's own may be on the meta device
    stock = torch.func.functional_call(module, {"weight": weight}, (states,))
    return _agree(stock, rms_norm(states, weight.shape, weight, epsilon))


def _is_gated_mlp(module: Any) -> bool:
    if not all(isinstance(getattr(module, name, None), nn.Module) for name in _GATED_PROJECTIONS):
        return False
    if {name.partition(".")[0] for name, _ in module.named_parameters()} != set(_GATED_PROJECTIONS):
        return False
    states = _trial_input(8)
    with ExitStack() as stack:
        # Each projection stands in as a product with a number, since its weights may be on the meta device.
        for name, factor in zip(_GATED_PROJECTIONS, (-1, 2, 3), strict=True):
            stack.enter_context(forward_replaced(getattr(module, name), partial(torch.mul, other=factor)))
        return _agree(module(states), 3 * (silu(-states) * (2 * states)))


def _is_gelu(module: Any) -> bool:
    if "GELU" not in type(module).__name__ or list(module.parameters()):
        return False
    states = _trial_input(8).double()  # far below zero, some forms are all rounding error in fp32
    return _agree(module(states), gelu(states, approximate="tanh"))


def _rms_norm(module: Any, stock: Any, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs:  # such as the gate of Mamba's norms, which the trial did not cover
        return stock(states, *args, **kwargs)
    return kernels.rms_norm(states, module.weight, module.variance_epsilon, stock)


def _gated_mlp(module: Any, states: Tensor) -> Tensor:
    """The projections are still called, so adapters, quantisation and sharding see no change."""
    return module.down_proj(kernels.gated_silu(module.gate_proj(states), module.up_proj(states)))


def _gelu(stock: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1 or kwargs:
        return stock(*args, **kwargs)
    return kernels.gelu(args[0], stock)
