"""The collectives of Ulysses sequence parallelism: a few ranks that each hold a slice of one row."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class SequenceGroup:
    group: Any
    rank: int
    size: int

    @classmethod
    def of_neighbours(cls, size: int) -> "SequenceGroup":
        return cls(dist.new_subgroups(size)[0], dist.get_rank() % size, size)

    def exchange(self, tensor: Tensor) -> Tensor:
        """[1, size * a, b, dim] -> [1, a, size * b, dim]: axis 1 is dealt out, and axis 2 is collected."""
        parts = _AllToAll.apply(tensor[0].unflatten(0, (self.size, -1)), self.group)
        return parts.transpose(0, 1).flatten(1, 2)[None]

    def assemble(self, values: Tensor, places: Tensor, length: int) -> Tensor:
        """Every rank's `values` at their `places`. All ranks go on to compute the same loss from the result, and each
        passes the gradient back to its own values only, so that the sum over ranks counts it once."""
        return _Sum.apply(values.new_zeros(length, *values.shape[1:]).index_copy(0, places, values), self.group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, received = group, torch.empty_like(tensor, memory_format=torch.contiguous_format)
        dist.all_to_all_single(received, tensor.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        total = tensor.clone()
        if total.numel():
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
