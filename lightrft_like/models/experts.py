"""The load-balancing loss of mixture-of-experts models."""

from collections.abc import Sequence

import torch
from torch import Tensor


def routing(router_logits: Sequence[Tensor], top_k: int) -> Tensor:
    """[tokens, 2, experts], averaged over layers: whether each expert was chosen, and its probability."""
    probabilities = torch.stack([logits.flatten(0, -2) for logits in router_logits]).float().softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1.0)
    return torch.stack([chosen.mean(0), probabilities.mean(0)], 1)


def imbalance(routed: Tensor, samples: Sequence[Tensor]) -> Tensor:
    """The Switch Transformer's loss, summed over samples, each given as the indices of its tokens.

    Taken over a micro-batch, as transformers does, it would depend on how the update was cut.
    """
    means = (routed[tokens].mean(0) for tokens in samples)
    return sum(((mean[0] * mean[1]).sum() for mean in means), routed[:0].sum()) * routed.shape[-1]
