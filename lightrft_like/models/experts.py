"""The load-balancing loss of mixture-of-experts models."""

from collections.abc import Sequence

import torch
from torch import Tensor


def routing(router_logits: Sequence[Tensor], top_k: int) -> Tensor:
    """From each layer's logits [..., experts] to [tokens, 2, experts], averaged over the layers.

    Index 0 says whether an expert was chosen, and index 1 is its probability.
    """
    probabilities = torch.stack([logits.flatten(0, -2) for logits in router_logits]).float().softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1.0)
    return torch.stack([chosen.mean(0), probabilities.mean(0)], 1)


def imbalance(routed: Tensor, samples: Sequence[Tensor]) -> Tensor:
    """The Switch Transformer's loss, summed over samples. `routed` is from `routing`; a sample is indices into it.

    Taken over a micro-batch, as transformers does, it would depend on how the update was cut into micro-batches.
    """
    total = routed[:0].sum()  # zero, but part of the autograd graph even if there are no samples
    for tokens in samples:
        chosen_share, mean_probability = routed[tokens].mean(0)  # each [experts]
        total = total + (chosen_share * mean_probability).sum()
    return total * routed.shape[-1]
