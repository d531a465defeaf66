"""The optimizer section."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from lightrft_like.config.base import Section


class OptimConfig(Section):
    # A run takes its default rates and its number of updates from config/defaults.py.
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw_8bit` keeps its moments in a quarter of the memory."""
    learning_rate: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate. The default depends on the command, and on whether LoRA is used."""
    critic_learning_rate: NonNegativeFloat = 1e-5
    """The critic's peak learning rate."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's moment decays."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It applies to matrices, not to biases and norms."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After warm-up, `linear` and `cosine` fall towards 0 at the end of the run."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to its peak."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this norm; null for no clipping."""
    updates_per_step: PositiveInt = 1
    """The rollout is cut into this many minibatches, with an optimizer update each."""
    epochs_per_step: PositiveInt = 1
    """Passes over each rollout."""
    aux_loss_coef: NonNegativeFloat = 0.0
    """Weight of the actor's load-balancing loss, for mixture-of-experts models."""
    ema_decay: float | None = Field(default=None, gt=0, lt=1)
    """Keep a moving average of the actor, which retains this share at each step, and save it as model-ema/."""
