"""The losses of implicit language Q-learning (Snell et al., 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightrft_like.algorithms.kl import MAX_LOG_RATIO
from lightrft_like.config import IlqlConfig


def ilql_losses(outputs: Sequence[Tensor], rewards: Tensor, last: Tensor, config: IlqlConfig) -> dict[str, Tensor]:
    """Each [tokens], for responses laid end to end; `last` marks their ends, after which the value is 0."""
    logprobs, values, target, qs, surprises = outputs
    target, following = target.detach(), values.detach().roll(-1) * ~last
    gap = target - values
    weights = (config.awac_beta * gap.detach()).clamp(max=MAX_LOG_RATIO).exp()
    losses = {
        "q_loss": (qs - (rewards + config.gamma * following)[:, None]).square().sum(1),
        "value_loss": torch.where(gap < 0, 1 - config.expectile, config.expectile) * gap.square(),
        "cql_loss": surprises.sum(1),
        "awac_loss": -weights * logprobs,
    }
    regular = config.cql_coef * losses["cql_loss"] + config.awac_coef * losses["awac_loss"]
    return {"loss": losses["q_loss"] + losses["value_loss"] + regular, **losses}
