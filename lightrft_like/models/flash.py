"""Shared-prompt attention on a GPU as one call over sequences of varied length, where the mask is plainly causal."""

import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention

from lightrft_like.errors import first_line

log = logging.getLogger(__name__)
Kernel = Callable[..., Tensor]
_TOLERANCE = 0.03  # relative, in bf16; a mask that is aligned wrongly is off by about 1


def _torch_kernel(*arguments: Tensor | int, softmax_scale: float, causal: bool) -> Tensor:
    """The FlashAttention 2 that ships inside torch. The arguments of its public wrapper differ between releases."""
    return torch.ops.aten._flash_attention_forward(*arguments, 0.0, causal, False, scale=softmax_scale)[0]


def kernel_for(query: Tensor, value: Tensor) -> Kernel | None:
    if not (value.is_cuda and value.dtype == torch.bfloat16):
        return None
    return _best_kernel(value.device, query.shape[1], value.shape[1], value.shape[3])


@functools.cache
def _best_kernel(device: torch.device, heads: int, key_heads: int, width: int) -> Kernel | None:
    try:
        from flash_attn import flash_attn_varlen_func as installed
    except ImportError:  # also if it was built for another torch
        installed = None
    for name, kernel in (("flash-attn", installed), ("torch's flash attention", _torch_kernel)):
        if kernel:
            with saved_tensors_hooks(Tensor.detach, Tensor.detach):  # activation checkpointing must not count this
                fault = fault_of(kernel, device, heads, key_heads, width)
            if fault is None:
                return kernel
            log.warning("%s is not used: %s.", name, fault)
    return None


@torch.enable_grad()
def fault_of(kernel: Kernel, device: torch.device, heads: int, key_heads: int, width: int) -> str | None:
    """Compare a kernel's output and gradients with masked attention, on a prompt of 3 tokens with two responses."""
    random = torch.Generator().manual_seed(0)
    shapes = [(1, count, 9, width) for count in (heads, key_heads, key_heads)]
    inputs = [torch.randn(shape, generator=random).to(device, torch.bfloat16).requires_grad_() for shape in shapes]
    owners = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2], device=device)
    mask = ((owners[:, None] == owners) | (owners == 0)).tril()
    query, key, value = (tensor.float().repeat_interleave(heads // tensor.shape[1], 1) for tensor in inputs)
    try:
        outputs = (
            Spans.of([[3, 2, 4]], device).attend(kernel, inputs[0], inputs[1], inputs[2], width**-0.5),
            scaled_dot_product_attention(query, key, value, mask).transpose(1, 2),
        )
        found, expected = (
            torch.cat([part.float().flatten() for part in (out, *torch.autograd.grad(out.square().sum(), inputs))])
            for out in outputs
        )
    except RuntimeError as error:  # an old GPU, or heads of a width that it lacks
        return first_line(error)
    gap = ((found - expected).norm() / expected.norm()).item()
    return None if gap < _TOLERANCE else f"it differs from masked attention by {gap:.2g}"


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
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        arguments = query, key[self.keys], value[self.keys], *self.edges, *self.longest
        return kernel(*arguments, softmax_scale=scale, causal=True)[None]
