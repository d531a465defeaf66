"""Rotary positions in one pass over memory, where transformers takes five.

Its attention modules call a global function for them. One module can be given another without any change to its class:
it runs the same code among a copy of the globals.
"""

import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lightrft_like.kernels import cpu

_NAME = "apply_rotary_pos_emb"


def fuse_rotation(module: nn.Module) -> None:
    if cpu.ENABLED and "forward" not in vars(module) and _rebound(type(module).forward):
        module.forward = functools.partial(_forward, module)


def _forward(module: nn.Module, *given: Any, **named: Any) -> Any:
    return _rebound(type(module).forward)(module, *given, **named)


@functools.cache
def _rebound(forward: Any) -> Any:
    """None unless it calls that function, itself or behind decorators, and the function pairs the halves of a head."""
    if not isinstance(forward, FunctionType):
        return None
    names, cells = forward.__globals__, forward.__closure__
    if (inner := getattr(forward, "__wrapped__", None)) and _rebound(inner):
        cells = cells and tuple(CellType(_rebound(inner)) if own.cell_contents is inner else own for own in cells)
    elif _NAME in forward.__code__.co_names and _NAME in names and _pairs_halves(names[_NAME]):
        names = names | {_NAME: functools.partial(_rotated, names[_NAME])}
    else:
        return None
    rebound = FunctionType(forward.__code__, names, None, forward.__defaults__, cells)
    rebound.__kwdefaults__ = forward.__kwdefaults__
    return rebound


def _pairs_halves(stock: Callable[..., Any]) -> bool:
    states, (cos, sin) = torch.arange(192.0).view(1, 2, 3, 32), torch.arange(192.0).view(2, 1, 3, 32)
    expected = states * cos + torch.cat([-states[..., 16:], states[..., :16]], 3) * sin
    return [own.tolist() for own in stock(states, -states, cos, sin)] == [expected.tolist(), (-expected).tolist()]


def _rotated(stock: Callable[..., Any], *given: Tensor, **named: Any) -> Any:
    pair, angles = given[:2], given[2:]
    if len(given) == 4 and not named and cpu.accepts(*given) and all(_kernel().fits(t, *angles) for t in pair):
        return tuple(_kernel().rotate(states, *angles) for states in pair)
    return stock(*given, **named)


@functools.cache
def _kernel() -> Any:
    from lightrft_like.kernels import rotary

    return rotary
