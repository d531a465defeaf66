"""Losses on preference pairs. `labels` are 1 where the first side wins, 0.5 for a tie, and 0 where it loses."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lightrft_like.config import DpoConfig

TIE = 0.5


def winners_lead(scores: Tensor, labels: Tensor) -> Tensor:
    """[pairs, 2, heads] -> [pairs, heads]: the winner's score minus the loser's, and 0 for a tie."""
    return (scores[:, 0] - scores[:, 1]) * (2 * labels - 1)


def chosen_and_rejected(values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """From values [pairs, 2] and labels [pairs, 1] without ties: the winners' values and the losers', each [pairs]."""
    first_wins = labels[:, 0] > TIE
    first, second = values.unbind(1)
    return torch.where(first_wins, first, second), torch.where(first_wins, second, first)


def bradley_terry(scores: Tensor, labels: Tensor, margins: Tensor, centring: float) -> Tensor:
    """[pairs, 2, heads] -> [pairs, heads]. A tie is half a win for each side, without a margin."""
    difference = scores[:, 0] - scores[:, 1]
    margins = margins * (labels != TIE)
    losses = -labels * logsigmoid(difference - margins) - (1 - labels) * logsigmoid(-difference - margins)
    return losses + centring * scores.sum(1).square()


def dpo_loss(log_ratios: Tensor, lengths: Tensor, labels: Tensor, config: DpoConfig) -> Tensor:
    """From each side's summed log(policy / reference) and its number of tokens, both [pairs, 2, 1], to [pairs, 1]."""
    if config.loss == "ipo":
        return (winners_lead(log_ratios / lengths, labels) - 1 / (2 * config.beta)).square()
    logits = config.beta * winners_lead(log_ratios, labels)
    return torch.relu(1 - logits) if config.loss == "hinge" else -logsigmoid(logits)


def agreement(scores: Tensor, labels: Tensor) -> Tensor:
    """1 where the winner has the higher score, and 0.5 where the scores are equal. Of no meaning for a tie."""
    return (winners_lead(scores, labels).sign() + 1) / 2
