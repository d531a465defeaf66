"""`torch.compile` for element-wise work on a GPU. On a CPU a tile stays in the cache, and compiling gains little."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightrft_like.errors import first_line

log = logging.getLogger(__name__)
Result = TypeVar("Result")
DEVICES = {"cuda"}


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function` must not change its arguments, since it runs again uncompiled if compiling fails."""
    implementation: Callable[..., Result] | None = None

    @functools.wraps(function)
    def call(first: Tensor, *others: Any) -> Result:
        nonlocal implementation
        if first.device.type not in DEVICES:
            return function(first, *others)
        if implementation is None:
            implementation = torch.compile(function, dynamic=True)
        try:
            return implementation(first, *others)
        except (torch._dynamo.exc.TorchDynamoException, torch._inductor.exc.InductorError) as error:
            log.warning("The log-prob head runs unfused, since it could not be compiled: %s", first_line(error))
            implementation = function
            return function(first, *others)

    return call
