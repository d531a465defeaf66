"""Shared-prompt attention as one call of FlashAttention's variable-length ("varlen") kernel, for causal masks."""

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
VarlenKernel = Callable[..., Tensor]  # with the signature of `flash_attn_varlen_func`
_TOLERANCE = 0.03  # relative, in bf16; a mask that is aligned wrongly is off by about 1


def torch_varlen(*arguments: Tensor | int, softmax_scale: float, causal: bool) -> Tensor:
    """The FlashAttention 2 that ships inside torch. The arguments of its public wrapper differ between releases."""
    return torch.ops.aten._flash_attention_forward(*arguments, 0.0, causal, False, scale=softmax_scale)[0]


def kernel_for(query: Tensor, value: Tensor) -> VarlenKernel | None:
    """A kernel that is known to be right for `query` [1, heads, tokens, dim] and `value` [1, key heads, ...]."""
    if not (value.is_cuda and value.dtype == torch.bfloat16):
        return None
    return _best_kernel(value.device, query.shape[1], value.shape[1], value.shape[3])


@functools.cache
def _best_kernel(device: torch.device, heads: int, key_heads: int, dim: int) -> VarlenKernel | None:
    try:
        from flash_attn import flash_attn_varlen_func as installed
    except ImportError:  # also if it was built for another torch
        installed = None
    for name, kernel in (("flash-attn", installed), ("torch's flash attention", torch_varlen)):
        if kernel is None:
            continue
        # This runs inside a layer, whose activation checkpointing must not count the tensors that the check saves.
        with saved_tensors_hooks(Tensor.detach, Tensor.detach):
            fault = fault_of(kernel, device, heads, key_heads, dim)
        if fault is None:
            return kernel
        log.warning("%s is not used: %s.", name, fault)
    return None


@torch.enable_grad()
def fault_of(kernel: VarlenKernel, device: torch.device, heads: int, key_heads: int, dim: int) -> str | None:
    """Compare a kernel's output and gradients with masked attention, on a prompt of 3 tokens with two responses."""
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(1, count, 9, dim, generator=generator).to(device, torch.bfloat16).requires_grad_()
        for count in (heads, key_heads, key_heads)
    ]
    segment = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2], device=device)  # 0 is the prompt
    mask = ((segment[:, None] == segment) | (segment == 0)).tril()
    query, key, value = (tensor.float().repeat_interleave(heads // tensor.shape[1], 1) for tensor in inputs)

    def with_gradients(output: Tensor) -> Tensor:
        gradients = torch.autograd.grad(output.square().sum(), inputs)
        return torch.cat([tensor.float().flatten() for tensor in (output, *gradients)])

    try:
        sequences = VarlenSequences.of([[3, 2, 4]], device)
        actual = with_gradients(sequences.attend(kernel, inputs[0], inputs[1], inputs[2], dim**-0.5))
        expected = with_gradients(scaled_dot_product_attention(query, key, value, mask).transpose(1, 2))
    except RuntimeError as error:  # an old GPU, or a head size that the kernel lacks
        return first_line(error)
    gap = ((actual - expected).norm() / expected.norm()).item()
    return None if gap < _TOLERANCE else f"it differs from masked attention by {gap:.2g}"


@dataclass(frozen=True)
class VarlenSequences:
    """A row as sequences: each prompt by itself, and each response's queries against its prompt's keys and its own."""

    key_indices: Tensor  # [keys]: tokens of the row, with a prompt's repeated before each of its responses
    cu_seqlens_q: Tensor  # [sequences + 1]
    cu_seqlens_k: Tensor  # [sequences + 1]
    max_seqlen_q: int
    max_seqlen_k: int

    @classmethod
    def of(cls, groups: list[list[int]], device: torch.device) -> "VarlenSequences":
        """Each group is its prompt's length, followed by the lengths of its responses."""
        query_lengths = [length for group in groups for length in group]
        segments = iter(torch.arange(sum(query_lengths)).split(query_lengths))
        keys = []
        for group in groups:
            prompt = next(segments)
            keys.append(prompt)
            keys += [torch.cat([prompt, next(segments)]) for _ in group[1:]]
        key_lengths = [len(indices) for indices in keys]

        def cumulative(lengths: list[int]) -> Tensor:
            return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)

        return cls(
            key_indices=torch.cat(keys).to(device),
            cu_seqlens_q=cumulative(query_lengths),
            cu_seqlens_k=cumulative(key_lengths),
            max_seqlen_q=max(query_lengths),
            max_seqlen_k=max(key_lengths),
        )

    def attend(self, kernel: VarlenKernel, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[1, heads, tokens, dim] -> [1, tokens, heads, dim].

        A response has fewer queries than keys. From flash-attn 2.1 on, the causal mask then ends at the last key.
        """
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        output = kernel(
            query,
            key[self.key_indices],
            value[self.key_indices],
            self.cu_seqlens_q,
            self.cu_seqlens_k,
            self.max_seqlen_q,
            self.max_seqlen_k,
            softmax_scale=scale,
            causal=True,
        )
        return output[None]
