"""The softmax over one tile of the vocabulary. `models/head.py` combines the tiles.

`projected` [tokens, tile width] is the output layer's result for the tile. `targets` [tokens, 1] counts from the tile's
first id, so a target in another tile is negative or beyond the width.
"""

import torch
from torch import Tensor

from lightrft_like.kernels.pytorch.compiled import compiled
from lightrft_like.kernels.types import HeadShape


def _target_columns(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """A valid column for each target, and whether the target lies in this tile at all; both [tokens, 1]."""
    columns = targets.clamp(0, width - 1)
    return columns, columns == targets


@compiled
def summary(projected: Tensor, targets: Tensor, shape: HeadShape, temperature: float) -> Tensor:
    """[tokens, 4]: the target's logit or 0, the largest logit, sum(exp(x)) and sum(x exp(x)).

    x is a logit minus the largest one.
    """
    logits = shape.logits(projected, temperature)
    columns, in_tile = _target_columns(targets, projected.shape[1])
    peak = logits.amax(1, keepdim=True)
    shifted = logits - peak
    weights = shifted.exp()
    mass = weights.sum(1, keepdim=True)
    moment = shifted.mul_(weights).sum(1, keepdim=True)
    return torch.cat([logits.gather(1, columns) * in_tile, peak, mass, moment], 1)


@compiled
def gradient(
    projected: Tensor,
    targets: Tensor,
    shape: HeadShape,
    temperature: float,
    logsumexp: Tensor,
    entropy: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
) -> Tensor:
    """The gradient with respect to `projected`, which an implementation may overwrite.

    The last four arguments are [tokens, 1]. `logsumexp` and `entropy` are over the whole vocabulary. The two incoming
    gradients are already multiplied by `shape.scale / temperature`.
    """
    logits = shape.logits(projected, temperature)
    columns, in_tile = _target_columns(targets, projected.shape[1])
    logprobs = logits - logsumexp
    factor = d_logprobs if d_entropy is None else d_logprobs + d_entropy * (logprobs + entropy)
    d_logits = logprobs.exp_().mul_(-factor).scatter_add_(1, columns, d_logprobs * in_tile)
    if shape.softcap:
        d_logits *= 1 - (logits * (temperature / shape.softcap)).square()  # the derivative of tanh
    return d_logits.to(projected.dtype)
