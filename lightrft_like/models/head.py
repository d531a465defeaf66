"""Log-probs and entropy from hidden states, a tile of the vocabulary at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightrft_like import kernels
from lightrft_like.models.compiled import compiled

# Logits held at once: what stays in a CPU's last-level cache, and what keeps a GPU busy.
_TILE_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}
# The first tiles, up to this many logits, are kept for the backward pass. The others are computed again there.
_KEPT_ELEMENTS = {"cpu": 2**26, "cuda": 2**30}
# A strategy that watches no gradient sets this attribute on the weight, which spares a second table of that size.
ADDS_DIRECTLY = "adds_gradient_directly"


@dataclass(frozen=True)
class HeadShape:
    """logits = softcap * tanh(scale * (states @ weight.T + bias) / softcap), for the first `vocabulary` ids."""

    vocabulary: int  # output rows beyond the tokenizer are padding: never sampled, never normalised over
    scale: float = 1.0
    softcap: float | None = None

    def finish(self, projected: Tensor, temperature: float) -> Tensor:
        """Tempered fp32 logits, which may be `projected` itself."""
        logits = projected.float()
        if self.softcap:
            return (logits * (self.scale / self.softcap)).tanh_().mul_(self.softcap / temperature)
        return logits if self.scale == temperature else logits * (self.scale / temperature)


def token_logprobs(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shape: HeadShape, temperature: float
) -> tuple[Tensor, Tensor]:
    """[tokens, hidden] -> the targets' log-probs and the entropies, both [tokens] in fp32."""
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    kept = _KEPT_ELEMENTS[device] * torch.is_grad_enabled()
    with torch.autocast(device, enabled=False):
        return _TiledLogprobs.apply(states.to(dtype), weight, bias, targets, shape, temperature, kept)


def _tiles(states: Tensor, shape: HeadShape) -> list[slice]:
    width = max(256, _TILE_ELEMENTS[states.device.type] // max(1, len(states)) // 64 * 64)
    return [slice(start, min(start + width, shape.vocabulary)) for start in range(0, shape.vocabulary, width)]


def _project(states: Tensor, weight: Tensor, bias: Tensor | None, ids: slice) -> Tensor:
    offset = None if bias is None else bias[ids].to(states.dtype)
    return torch.nn.functional.linear(states, weight[ids].to(states.dtype), offset)


def _within(offsets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each target's column in a tile, and whether it lies in that tile at all; both [tokens, 1]."""
    columns = offsets.clamp(0, width - 1)
    return columns, columns == offsets


@compiled
def _summary(projected: Tensor, offsets: Tensor, shape: HeadShape, temperature: float) -> Tensor:
    """[tokens, 4] for a tile: the target's logit or 0, the peak, and the mass and moment relative to the peak."""
    logits, (columns, inside) = shape.finish(projected, temperature), _within(offsets, projected.shape[1])
    peak = logits.amax(1, keepdim=True)
    shifted = logits - peak
    weights = shifted.exp()
    mass, moment = weights.sum(1, keepdim=True), shifted.mul_(weights).sum(1, keepdim=True)
    return torch.cat([logits.gather(1, columns) * inside, peak, mass, moment], 1)


@compiled
def _gradient(
    projected: Tensor,
    offsets: Tensor,
    shape: HeadShape,
    temperature: float,
    normaliser: Tensor,
    entropy: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
) -> Tensor:
    """With respect to `projected`. The other tensors are [tokens, 1], and the upstream ones include the logit scale."""
    logits, (columns, inside) = shape.finish(projected, temperature), _within(offsets, projected.shape[1])
    logprobs = logits - normaliser
    factor = d_logprobs if d_entropy is None else d_logprobs + d_entropy * (logprobs + entropy)
    d_logits = logprobs.exp_().mul_(-factor).scatter_add_(1, columns, d_logprobs * inside)
    if shape.softcap:
        d_logits *= 1 - (logits * (temperature / shape.softcap)).square()
    return d_logits.to(projected.dtype)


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
        kept: int,
    ) -> tuple[Tensor, Tensor]:
        ctx.kept, summaries = {}, []
        for ids in _tiles(states, shape):
            projected, offsets = _project(states, weight, bias, ids), targets[:, None] - ids.start
            if kernels.serve(projected) and not shape.softcap:
                summaries.append(kernels.softmax.summary(projected, offsets, shape.scale / temperature))
            else:
                summaries.append(_summary(projected, offsets, shape, temperature))
            if ids.stop * len(states) <= kept:
                ctx.kept[ids.start] = projected
        # [tokens, tiles]. Everything is kept relative to the largest logit, so logits near 100 cost no precision.
        chosen, peak, mass, moment = torch.stack(summaries, 2).unbind(1)
        top = peak.amax(1, keepdim=True)
        offset = peak - top
        total = (mass * offset.exp()).sum(1, keepdim=True)
        entropy = total.log() - ((moment + mass * offset) * offset.exp()).sum(1, keepdim=True) / total
        ctx.save_for_backward(states, weight, bias, targets, top + total.log(), entropy)
        ctx.shape, ctx.temperature = shape, temperature
        ctx.set_materialize_grads(False)
        return (chosen.sum(1, keepdim=True) - top - total.log())[:, 0], entropy[:, 0]

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, normaliser, entropy = ctx.saved_tensors
        shape, temperature = ctx.shape, ctx.temperature
        gain = shape.scale / temperature
        upstream = (
            torch.zeros_like(entropy) if d_logprobs is None else d_logprobs[:, None] * gain,
            None if d_entropy is None else d_entropy[:, None] * gain,
        )
        d_states = torch.zeros_like(states, dtype=torch.float32)
        direct = getattr(weight, ADDS_DIRECTLY, False) and weight.grad is not None
        d_weight = weight.grad if direct else torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for ids in _tiles(states, shape):
            projected = ctx.kept.pop(ids.start) if ids.start in ctx.kept else _project(states, weight, bias, ids)
            offsets = targets[:, None] - ids.start
            if kernels.serve(projected) and not shape.softcap:
                d_projected = kernels.softmax.gradient(projected, offsets, gain, normaliser, entropy, *upstream)
            else:
                d_projected = _gradient(projected, offsets, shape, temperature, normaliser, entropy, *upstream)
            d_states += d_projected @ weight[ids].to(states.dtype)
            if d_weight is not None:
                d_weight[ids].add_(d_projected.T @ states)
            if d_bias is not None:
                d_bias[ids] = d_projected.sum(0)
        return d_states.to(states.dtype), None if direct else d_weight, d_bias, None, None, None, None
