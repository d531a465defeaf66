"""Shared-prompt attention as one call of flash-attn, where that is installed and the mask is plainly causal."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Kernel = Callable[..., Tensor]


@functools.cache
def _installed() -> Kernel | None:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:  # also if it was built for another torch
        return None
    return flash_attn_varlen_func


def kernel_for(values: Tensor) -> Kernel | None:
    return _installed() if values.is_cuda and values.dtype == torch.bfloat16 and values.shape[-1] <= 256 else None


@dataclass(frozen=True)
class Spans:
    """A row as sequences: each prompt by itself, and each response's queries against its prompt's keys and its own."""

    keys: Tensor  # places in the row
    edges: tuple[Tensor, ...]  # of the sequences, among the queries and among `keys`
    longest: tuple[int, ...]  # likewise

    @classmethod
    def of(cls, groups: list[list[int]], device: torch.device) -> "Spans":
        lengths = [length for group in groups for length in group]
        places, keys = iter(torch.arange(sum(lengths)).split(lengths)), []
        for group in groups:
            prompt = next(places)
            keys += [prompt, *(torch.cat([prompt, next(places)]) for _ in group[1:])]
        sizes = lengths, list(map(len, keys))
        edges = (torch.tensor([0, *itertools.accumulate(own)], dtype=torch.int32, device=device) for own in sizes)
        return cls(torch.cat(keys).to(device), tuple(edges), tuple(map(max, sizes)))

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """From flash-attn 2.1 on, a causal mask is aligned with the last key."""
        query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
        arguments = query, key[self.keys], value[self.keys], *self.edges, *self.longest
        return kernel(*arguments, softmax_scale=scale, causal=True)[None]
