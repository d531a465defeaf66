"""Log-probs and entropy from hidden states, a tile of the vocabulary at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Logits held at once: what stays in a CPU's last-level cache, and what keeps a GPU busy.
_TILE_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}


@dataclass(frozen=True)
class HeadShape:
    """logits = softcap * tanh(scale * (states @ weight.T + bias) / softcap), for the first `vocabulary` ids."""

    vocabulary: int  # output rows beyond the tokenizer are padding: never sampled, never normalised over
    scale: float = 1.0
    softcap: float | None = None

    def finish(self, projected: Tensor, temperature: float) -> Tensor:
        """Tempered fp32 logits; this overwrites `projected`."""
        logits = projected.float()
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)


def token_logprobs(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shape: HeadShape, temperature: float
) -> tuple[Tensor, Tensor]:
    """[tokens, hidden] -> the targets' log-probs and the entropies, both [tokens] in fp32."""
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return _TiledLogprobs.apply(states.to(dtype), weight, bias, targets, shape, temperature)


def _tiles(
    states: Tensor, weight: Tensor, bias: Tensor | None, shape: HeadShape, temperature: float
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The ids, the weights [width, hidden] and the logits [tokens, width] of each tile."""
    width = max(256, _TILE_ELEMENTS[states.device.type] // max(1, len(states)) // 64 * 64)
    for start in range(0, shape.vocabulary, width):
        ids = slice(start, min(start + width, shape.vocabulary))
        rows = weight[ids].to(states.dtype)
        projected = torch.nn.functional.linear(states, rows, None if bias is None else bias[ids].to(states.dtype))
        yield ids, rows, shape.finish(projected, temperature)


def _within(targets: Tensor, ids: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in a tile, and whether it lies in that tile at all; both [tokens, 1]."""
    offsets = targets[:, None] - ids.start
    columns = offsets.clamp(0, ids.stop - ids.start - 1)
    return columns, columns == offsets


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
    ) -> tuple[Tensor, Tensor]:
        chosen = states.new_zeros(len(states), 1, dtype=torch.float32)
        peaks, masses, moments = [], [], []
        for ids, _, logits in _tiles(states, weight, bias, shape, temperature):
            columns, inside = _within(targets, ids)
            chosen += logits.gather(1, columns) * inside
            peaks.append(logits.amax(1, keepdim=True))
            weights = logits.sub_(peaks[-1]).exp()
            masses.append(weights.sum(1, keepdim=True))
            moments.append(weights.mul_(logits).sum(1, keepdim=True))
        # [tokens, tiles]. Everything is kept relative to the largest logit, so logits near 100 cost no precision.
        peak, mass, moment = (torch.cat(parts, 1) for parts in (peaks, masses, moments))
        top = peak.amax(1, keepdim=True)
        offset = peak - top
        total = (mass * offset.exp()).sum(1, keepdim=True)
        entropy = total.log() - ((moment + mass * offset) * offset.exp()).sum(1, keepdim=True) / total
        ctx.save_for_backward(states, weight, bias, targets, top + total.log(), entropy)
        ctx.shape, ctx.temperature = shape, temperature
        ctx.set_materialize_grads(False)
        return (chosen - top - total.log())[:, 0], entropy[:, 0]

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, normaliser, entropy = ctx.saved_tensors
        shape, temperature = ctx.shape, ctx.temperature
        gain = shape.scale / temperature
        upstream = torch.zeros_like(entropy) if d_logprobs is None else d_logprobs[:, None] * gain
        d_states = torch.zeros_like(states, dtype=torch.float32)
        d_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for ids, rows, logits in _tiles(states, weight, bias, shape, temperature):
            slope = 1 - (logits * (temperature / shape.softcap)).square() if shape.softcap else None
            logprobs = logits.sub_(normaliser)
            factor = upstream if d_entropy is None else upstream + d_entropy[:, None] * gain * (logprobs + entropy)
            columns, inside = _within(targets, ids)
            d_logits = logprobs.exp_().mul_(-factor).scatter_add_(1, columns, upstream * inside)
            d_projected = (d_logits if slope is None else d_logits.mul_(slope)).to(states.dtype)
            d_states += d_projected @ rows
            if d_weight is not None:
                d_weight[ids] = d_projected.T @ states
            if d_bias is not None:
                d_bias[ids] = d_projected.sum(0)
        return d_states.to(states.dtype), d_weight, d_bias, None, None, None
