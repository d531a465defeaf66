"""Losses on preference pairs. `labels` are 1 where the first side wins, 0.5 for a tie, and 0 where it loses."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lightrft_like.config import DpoConfig


def bradley_terry(scores: Tensor, labels: Tensor, margins: Tensor, centring: float) -> Tensor:
    """[pairs, 2, heads] -> [pairs, heads]. A tie is half a win for each side, without a margin."""
    lead, margins = scores[:, 0] - scores[:, 1], margins * (labels != 0.5)
    losses = -labels * logsigmoid(lead - margins) - (1 - labels) * logsigmoid(-lead - margins)
    return losses + centring * scores.sum(1).square()


def dpo_loss(log_ratios: Tensor, lengths: Tensor, labels: Tensor, config: DpoConfig) -> Tensor:
    """From each side's summed log(policy / reference) and its tokens, both [pairs, 2]."""
    if config.loss == "ipo":
        log_ratios = log_ratios / lengths
    lead = (log_ratios[:, 0] - log_ratios[:, 1]) * (2 * labels - 1)
    if config.loss == "ipo":
        return (lead - 1 / (2 * config.beta)).square()
    return torch.relu(1 - config.beta * lead) if config.loss == "hinge" else -logsigmoid(config.beta * lead)


def agreement(scores: Tensor, labels: Tensor) -> Tensor:
    """1 where the winner has the higher score, and 0.5 where the scores are equal. Of no meaning for a tie."""
    return ((scores[:, 0] - scores[:, 1]).sign() * (2 * labels - 1) + 1) / 2
