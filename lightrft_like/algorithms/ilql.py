"""The losses of implicit language Q-learning (Snell et al., 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightrft_like.algorithms.kl import MAX_LOG_RATIO
from lightrft_like.config import IlqlConfig


def ilql_losses(outputs: Sequence[Tensor], rewards: Tensor, is_last: Tensor, config: IlqlConfig) -> dict[str, Tensor]:
    """The total loss and its four terms, each [tokens], for responses laid end to end.

    `outputs` are the model's: log-probs, V and the target Q, each [tokens]; then Q and the cross-entropy of Q taken as
    logits, each [tokens, 2] for the two Q heads. `is_last` marks each response's last token.
    """
    logprobs, values, target_q, q_values, q_cross_entropy = outputs
    next_values = values.detach().roll(-1) * ~is_last  # after a response's end the value is 0
    advantages = target_q.detach() - values
    awac_weights = (config.awac_beta * advantages.detach()).clamp(max=MAX_LOG_RATIO).exp()  # clamped against overflow
    losses = {
        "q_loss": (q_values - (rewards + config.gamma * next_values)[:, None]).square().sum(1),
        "value_loss": torch.where(advantages < 0, 1 - config.expectile, config.expectile) * advantages.square(),
        "cql_loss": q_cross_entropy.sum(1),
        "awac_loss": -awac_weights * logprobs,
    }
    regularisers = config.cql_coef * losses["cql_loss"] + config.awac_coef * losses["awac_loss"]
    return {"loss": losses["q_loss"] + losses["value_loss"] + regularisers, **losses}
