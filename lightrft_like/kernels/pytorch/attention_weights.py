"""Attention's softmax written out, for what SDPA lacks: a soft-cap on the scores, and attention sinks."""

import torch
from torch import Tensor

from lightrft_like.kernels.types import AttentionCall


def additive_mask(allowed: Tensor) -> Tensor:
    return torch.where(allowed, 0.0, -torch.inf)


def attention_weights(call: AttentionCall, scores: Tensor, mask: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax of unscaled fp32 `scores` [..., keys].

    `mask` is additive. `sinks` is `call.sinks`, in a shape that broadcasts to [..., 1].
    """
    if call.softcap:
        scores = torch.tanh(scores * (call.scale / call.softcap))
    scores = torch.add(mask, scores, alpha=call.softcap or call.scale)
    if sinks is None:
        return scores.softmax(-1).to(call.value.dtype)
    scores = torch.cat([scores, sinks.float().expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :-1].to(call.value.dtype)
