"""A copy of a sharded model that holds whole weights only while an engine needs them."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightrft_like.errors import UserError
from lightrft_like.strategies.placement import memory_of


class UnshardedCopy:
    """Has the model's modules, with empty parameters. Once it is filled, it runs without collectives.

    Make it before the model is sharded, so that it gets none of the back end's hooks.
    """

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.bytes = sum(parameter.numel() for parameter in module.parameters()) * dtype.itemsize
        # `deepcopy` takes an object from its memo, by id, instead of copying it.
        memo = {id(parameter): nn.Parameter(self._empty(), requires_grad=False) for parameter in module.parameters()}
        self.module: Any = copy.deepcopy(module, memo)

    def _empty(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    @contextmanager
    def filled(
        self, sharded: nn.Module, gather: Callable[[Any], Tensor], names: Collection[str] | None
    ) -> Iterator[Any]:
        """Yields the copy with the named weights of `sharded`, or all. `gather` makes one parameter whole."""
        if names is None:
            self._check_fits()
        wanted = {name: p for name, p in self.module.named_parameters() if names is None or name in names}
        try:
            with torch.no_grad():
                for name, parameter in wanted.items():
                    parameter.data = gather(sharded.get_parameter(name))
                for name, buffer in self.module.named_buffers():
                    if names is None or name in names:
                        buffer.data = sharded.get_buffer(name).to(self.device, copy=True)
            yield self.module
        finally:
            for parameter in wanted.values():
                parameter.data = self._empty()

    def _check_fits(self) -> None:
        free, _ = memory_of(self.device)
        if self.bytes > free:
            raise UserError(
                f"rollout.engine: `native` needs a whole copy of the model ({self.bytes / 2**30:.1f} GB) on each rank, "
                f"and {free / 2**30:.1f} GB are free; use vllm or sglang with rollout.tensor_parallel"
            )
