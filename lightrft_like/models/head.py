"""Log-probs and entropy from hidden states, a tile of the vocabulary at a time.

The logits of all tokens, [tokens, vocabulary], would be the largest tensor of a pass. They never exist at once.
"""

from typing import Any

import torch
from torch import Tensor

from lightrft_like import kernels
from lightrft_like.kernels.types import HeadShape

# Logits in a tile: what stays in a CPU's last-level cache, and what keeps a GPU busy.
_TILE_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}
# The first tiles, up to this many logits, are kept for the backward pass. The others are computed again there.
_KEPT_ELEMENTS = {"cpu": 2**26, "cuda": 2**30}
# A strategy without gradient hooks sets this attribute on the head's weight. The backward pass then adds to
# `weight.grad` in place, which saves a second [vocabulary, hidden] tensor.
ADDS_DIRECTLY = "adds_gradient_directly"


def token_logprobs(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shape: HeadShape, temperature: float
) -> tuple[Tensor, Tensor]:
    """The log-probs of `targets` [tokens] and the entropies, both [tokens] in fp32.

    `states` is [tokens, hidden], `weight` [vocabulary, hidden] and `bias` [vocabulary].
    """
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    kept_elements = _KEPT_ELEMENTS[device] if torch.is_grad_enabled() else 0
    with torch.autocast(device, enabled=False):
        return _TiledLogprobs.apply(states.to(dtype), weight, bias, targets, shape, temperature, kept_elements)


def _tiles(states: Tensor, shape: HeadShape) -> list[slice]:
    """Ranges of token ids. Their width is a multiple of 64, which suits every matrix kernel."""
    width = max(256, _TILE_ELEMENTS[states.device.type] // max(1, len(states)) // 64 * 64)
    return [slice(start, min(start + width, shape.vocabulary)) for start in range(0, shape.vocabulary, width)]


def _project(states: Tensor, weight: Tensor, bias: Tensor | None, tile: slice) -> Tensor:
    """[tokens, hidden] -> [tokens, tile width]"""
    tile_bias = None if bias is None else bias[tile].to(states.dtype)
    return torch.nn.functional.linear(states, weight[tile].to(states.dtype), tile_bias)


class _TiledLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shape: HeadShape,
        temperature: float,
        kept_elements: int,
    ) -> tuple[Tensor, Tensor]:
        ctx.kept_tiles = {}  # by first id
        summaries = []
        for tile in _tiles(states, shape):
            projected = _project(states, weight, bias, tile)
            softmax = kernels.softmax_for(projected, shape)
            summaries.append(softmax.summary(projected, targets[:, None] - tile.start, shape, temperature))
            if tile.stop * len(states) <= kept_elements:
                ctx.kept_tiles[tile.start] = projected

        # Each is [tokens, tiles]. Sums are relative to the largest logit, so logits near 100 cost no precision.
        target_logit, peak, mass, moment = torch.stack(summaries, 2).unbind(1)
        top = peak.amax(1, keepdim=True)
        shift = peak - top
        total = (mass * shift.exp()).sum(1, keepdim=True)
        entropy = total.log() - ((moment + mass * shift) * shift.exp()).sum(1, keepdim=True) / total
        logprobs = target_logit.sum(1, keepdim=True) - top - total.log()

        ctx.save_for_backward(states, weight, bias, targets, top + total.log(), entropy)
        ctx.shape = shape
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)  # an unused entropy then costs nothing in the backward pass
        return logprobs[:, 0], entropy[:, 0]

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, logsumexp, entropy = ctx.saved_tensors
        logit_scale = ctx.shape.scale / ctx.temperature
        d_logprobs = torch.zeros_like(entropy) if d_logprobs is None else d_logprobs[:, None] * logit_scale
        d_entropy = None if d_entropy is None else d_entropy[:, None] * logit_scale

        d_states = torch.zeros_like(states, dtype=torch.float32)
        in_place = getattr(weight, ADDS_DIRECTLY, False) and weight.grad is not None
        d_weight = None
        if in_place:
            d_weight = weight.grad
        elif ctx.needs_input_grad[1]:
            d_weight = torch.zeros_like(weight)
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None

        for tile in _tiles(states, ctx.shape):
            projected = ctx.kept_tiles.pop(tile.start, None)
            if projected is None:
                projected = _project(states, weight, bias, tile)
            tile_targets = targets[:, None] - tile.start
            d_projected = kernels.softmax_for(projected, ctx.shape).gradient(
                projected, tile_targets, ctx.shape, ctx.temperature, logsumexp, entropy, d_logprobs, d_entropy
            )
            d_states += d_projected @ weight[tile].to(states.dtype)
            if d_weight is not None:
                d_weight[tile].add_(d_projected.T @ states)
            if d_bias is not None:
                d_bias[tile] = d_projected.sum(0)
        return d_states.to(states.dtype), None if in_place else d_weight, d_bias, None, None, None, None
