"""The algorithm section and its presets."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lightrft_like.config.base import Section

KLEstimator = Literal["k1", "k2", "k3"]
Reduction = Literal["sequence_mean", "token_mean"]
Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]

# The field defaults below are GRPO's; a preset lists where it departs from them.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {
        "advantage": "gae",
        "whiten_advantages": True,
        "reduction": "token_mean",
        "kl_coef": 0.05,
        "kl_in": "reward",
        "kl_estimator": "k1",
    },
}


class AlgorithmConfig(Section):
    name: Literal["grpo", "ppo"] = "grpo"
    """The preset that fills in the other fields."""
    advantage: Literal["group", "gae"] = "group"
    """`group` standardises rewards within a prompt's samples; `gae` trains a critic."""
    std_epsilon: PositiveFloat = 1e-6
    """Added to a group's standard deviation."""
    whiten_advantages: bool = False
    """Standardise advantages over all tokens of the step."""
    clip: PositiveFloat = 0.2
    """The policy ratio is clipped to 1 +- this."""
    reduction: Reduction = "sequence_mean"
    """`sequence_mean` weighs every response alike, `token_mean` every token."""
    correction: Correction = "token_truncate"
    """Importance weights for the gap between sampler and trainer: per token or per response, capped or masked."""
    correction_limit: float = Field(default=2.0, gt=1)
    """A weight is capped at this; or, in the masking modes, set to 0 above it or below its inverse."""
    kl_coef: NonNegativeFloat = 0.04
    """Weight of the KL to the starting model. At 0 no reference model is loaded."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Where the KL term enters."""
    kl_estimator: KLEstimator = "k3"
    """With x = log p - log p_ref: k1 is x, k2 is x^2 / 2, k3 is exp(-x) - 1 + x."""
    kl_target: PositiveFloat | None = None
    """Adapt `kl_coef` so that the logged `kl` (nats per token) approaches this."""
    kl_horizon: PositiveInt = 10_000
    """The adaptive coefficient moves by at most 20% per this many samples."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """GAE's discount."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """GAE's trade between bias (0) and variance (1)."""
    value_clip: PositiveFloat | None = 0.2
    """How far a value may move from its rollout-time estimate; null for no clipping."""
    critic_warmup_steps: NonNegativeInt = 0
    """Steps at the start in which only the critic trains."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, values: Any) -> Any:
        if isinstance(values, str):
            values = {"name": values}
        return {**PRESETS.get(str(values.get("name")), {}), **values} if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _check(self) -> Self:
        preset = PRESETS[self.name]
        if self.has_critic:
            self.refuse_unused(["std_epsilon"], "with advantage 'gae'")
        else:
            self.refuse_unused(["gamma", "gae_lambda", "value_clip", "critic_warmup_steps"], "without a critic")
        if self.kl_coef == 0:
            self.refuse_unused(["kl_in", "kl_estimator", "kl_target"], "at kl_coef 0", preset)
        if self.correction == "none":
            self.refuse_unused(["correction_limit"], "with correction 'none'")
        if self.kl_target is None:
            self.refuse_unused(["kl_horizon"], "without kl_target")
        return self

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"
