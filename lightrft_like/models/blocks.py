"""Shared-prompt attention on a CPU: blocks that are full or plainly causal, joined by their log-sum-exp.

No mask is made, no prompt's keys are copied for a response, and all of a group's responses meet the prompt in one call.
"""

from typing import Any

import torch
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
Block = tuple[slice, slice, bool]  # queries, keys, and whether it is causal


def blocks_of(groups: list[list[int]], absent: list[int]) -> list[Block]:
    """`absent` counts, per group, the prompt's first tokens that have keys and no queries: none, or all but one."""
    blocks, query, key = [], 0, 0
    for (prompt, *responses), missing in zip(groups, absent, strict=True):
        first, shared = query if missing else query + prompt, slice(key, key + prompt)
        if missing:
            query, key = query + 1, key + prompt
        for length in responses if missing else [prompt, *responses]:
            blocks.append((slice(query, query + length), slice(key, key + length), True))
            query, key = query + length, key + length
        if query > first:
            blocks.append((slice(first, query), shared, False))
    return blocks


class BlockAttention(torch.autograd.Function):
    """[1, heads, tokens, dim] -> [1, tokens, heads, dim]"""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float) -> Tensor:
        result = torch.zeros_like(query.transpose(1, 2), memory_format=torch.contiguous_format)
        output = result.transpose(1, 2)
        totals = query.new_full(query.shape[:3], -torch.inf, dtype=torch.float32)
        for rows, columns, causal in blocks:
            part, total = _forward(
                query[:, :, rows], key[:, :, columns], value[:, :, columns], 0.0, causal, scale=scale
            )
            if causal:  # the first block of these queries
                output[:, :, rows], totals[:, :, rows] = part, total
            else:
                totals[:, :, rows] = joint = torch.logaddexp(totals[:, :, rows], total)
                output[:, :, rows].lerp_(part, (total - joint).exp_()[..., None].to(part.dtype))
        ctx.save_for_backward(query, key, value, result, totals)
        ctx.blocks, ctx.scale = blocks, scale
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Given the joint output and log-sum-exp, the kernel yields each block's exact share of the gradient."""
        query, key, value, output, totals = ctx.saved_tensors
        upstream, output, heads = upstream.transpose(1, 2), output.transpose(1, 2), key.shape[1]
        # The kernel gives each thread whole key heads, of which there may be very few.
        key, value = (tensor.repeat_interleave(query.shape[1] // heads, 1) for tensor in (key, value))
        sums = [torch.zeros_like(tensor) for tensor in (query, key, value)]
        for rows, columns, causal in ctx.blocks:
            inputs = query[:, :, rows], key[:, :, columns], value[:, :, columns], output[:, :, rows], totals[:, :, rows]
            parts = _backward(upstream[:, :, rows], *inputs, 0.0, causal, scale=ctx.scale)
            for whole, places, part in zip(sums, (rows, columns, columns), parts, strict=True):
                whole[:, :, places].add_(part)
        return sums[0], *(whole.unflatten(1, (heads, -1)).sum(2) for whole in sums[1:]), None, None
