"""The collectives of Ulysses sequence parallelism, in which a few ranks each hold a slice of one packed sequence."""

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
        """Splits the job into groups of `size` consecutive ranks, and returns this rank's. All ranks call it."""
        group, _ = dist.new_subgroups(size)
        return cls(group, dist.get_rank() % size, size)

    def exchange(self, tensor: Tensor) -> Tensor:
        """All-to-all: [1, size * a, b, dim] -> [1, a, size * b, dim]. Axis 1 is scattered, and axis 2 is gathered.

        Before attention, it trades all heads of a slice of the tokens for some heads of all tokens; afterwards, back.
        """
        parts = _AllToAll.apply(tensor[0].unflatten(0, (self.size, -1)), self.group)
        return parts.transpose(0, 1).flatten(1, 2)[None]

    def assemble(self, values: Tensor, places: Tensor, length: int) -> Tensor:
        """Returns [length, ...], which has every rank's `values` at the indices `places`.

        All ranks go on to compute the same loss from the result. Each passes the gradient back to its own values
        only, so that the sum over the ranks counts it once.
        """
        local = values.new_zeros(length, *values.shape[1:]).index_copy(0, places, values)
        return _AllReduce.apply(local, self.group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        received = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        dist.all_to_all_single(received, tensor.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class _AllReduce(torch.autograd.Function):
    """Sums over the ranks in the forward pass, and is the identity in the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        total = tensor.clone()
        if total.numel():
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
