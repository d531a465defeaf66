"""The algorithm section and its presets."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lightrft_like.config.base import Section
from lightrft_like.config.importing import is_import_path
from lightrft_like.config.user_functions import FunctionName, FunctionOptions, UserFunction
from lightrft_like.errors import UserError, suggestion

KLEstimator = Literal["k1", "k2", "k3"]
Reduction = Literal["sequence_mean", "token_mean", "constant"]
Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]
Preset = Literal[
    "grpo", "ppo", "dapo", "dr_grpo", "gspo", "gmpo", "cispo", "rloo", "reinforce_pp", "reinforce_pp_baseline", "cpgd",
    "rejection_sampling",
]  # fmt: skip
ADVANTAGES = ("group", "centred", "leave_one_out", "reward", "best", "gae")
LOSSES = ("ppo", "gspo", "gmpo", "cispo", "cpgd", "likelihood")

# What a user's function may take. One with `**kwargs` gets the basic inputs, and the others only if it names them.
_BASIC_LOSS_INPUTS = ("logprobs", "old_logprobs", "advantages", "lengths")
_FURTHER_LOSS_INPUTS = ("entropy", "reference_logprobs", "log_metric")
_BASIC_ADVANTAGE_INPUTS = ("rewards", "lengths", "token_rewards")
_FURTHER_ADVANTAGE_INPUTS = (
    "rewards_by_name", "completion_ids", "truncated", "old_logprobs", "entropy", "reference_logprobs", "progress",
    "log_metric",
)  # fmt: skip
_REFERENCE_FIELDS = ("kl_estimator", "reference_refresh_every")  # they act wherever there is a reference model

_KL_AS_REWARD = {"kl_in": "reward", "kl_estimator": "k1"}
_PER_TOKEN = {"reduction": "token_mean", "kl_coef": 0}
_WHITENED = {"whiten_advantages": True, "reduction": "token_mean"}
# The field defaults below are GRPO's; a preset lists where it departs from them.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"advantage": "gae", "kl_coef": 0.05, **_WHITENED, **_KL_AS_REWARD},
    "dapo": {"clip_high": 0.28, "overlong_buffer": 0.2, "dynamic_sampling": True, **_PER_TOKEN},
    "dr_grpo": {"advantage": "centred", "reduction": "constant", "kl_coef": 0},
    "gspo": {"loss": "gspo", "clip": 3e-4, "clip_high": 4e-4, "kl_coef": 0},
    "gmpo": {"loss": "gmpo", "clip": 0.4, "kl_coef": 0},
    "cispo": {"loss": "cispo", "clip_high": 4.0, **_PER_TOKEN},
    "rloo": {"advantage": "leave_one_out", "reduction": "constant", "kl_coef": 0.05, **_KL_AS_REWARD},
    "reinforce_pp": {"advantage": "reward", "kl_coef": 0.01, **_WHITENED, **_KL_AS_REWARD},
    "reinforce_pp_baseline": {"advantage": "centred", "kl_coef": 0.01, "kl_estimator": "k2", **_WHITENED},
    "cpgd": {"loss": "cpgd", "drift_coef": 0.1, **_PER_TOKEN},
    "rejection_sampling": {"advantage": "best", "loss": "likelihood", "correction": "none", **_PER_TOKEN},
}
Share = Annotated[float, Field(ge=0, le=1)]


class AlgorithmConfig(Section):
    name: Preset = "grpo"
    """The preset that fills in the other fields."""
    overlong_buffer: Share = 0.0
    """Over this last share of rollout.max_new_tokens, a penalty grows to `overlong_penalty`."""
    overlong_penalty: PositiveFloat = 1.0
    """What a response of full length loses."""
    reward_norm: Literal["none", "running_scale", "running", "step"] = "none"
    """Divide rewards by their deviation so far; or standardise them, over the run so far or over the step."""
    reward_clip: PositiveFloat | None = None
    """After `reward_norm`, rewards are clipped to +- this."""
    dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal by new prompts."""
    max_refills: PositiveInt = 8
    """Further rounds of sampling in a step, after which it makes do with the groups that it has."""
    advantage: FunctionName = "group"
    """group, centred, leave_one_out, reward, best, gae (which trains a critic), or your own file.py:function."""
    advantage_kwargs: FunctionOptions = {}
    """Keyword arguments for your own advantage function."""
    std_epsilon: PositiveFloat = 1e-6
    """Added to a group's standard deviation."""
    quantiles: tuple[Share, Share] = (0.7, 0.95)
    """For `best`: samples from this quantile of their group on are kept, at the first step and at the last."""
    whiten_advantages: bool = False
    """Standardise advantages over all tokens of the step."""
    advantage_clip: PositiveFloat | None = None
    """After any whitening, advantages are clipped to +- this."""
    mask_truncated: bool = False
    """Responses that reached the limit on tokens or turns count in the baseline, and are not trained."""
    loss: FunctionName = "ppo"
    """ppo, gspo, gmpo, cispo, cpgd, likelihood, or your own file.py:function."""
    loss_kwargs: FunctionOptions = {}
    """Keyword arguments for your own loss function."""
    clip: float = Field(default=0.2, gt=0, lt=1)
    """The policy ratio is clipped below at 1 - this; under `gmpo`, its logarithm at minus this."""
    clip_high: PositiveFloat | None = None
    """The policy ratio is clipped above at 1 + this; under `gmpo`, its logarithm at this. Default: `clip`."""
    dual_clip: float | None = Field(default=None, gt=1)
    """For `ppo`: with a negative advantage, the ratio counts as at most this."""
    drift_coef: NonNegativeFloat = 0.0
    """Weight of CPGD's KL to the policy at the start of the step."""
    entropy_coef: NonNegativeFloat = 0.0
    """Weight of a bonus for entropy."""
    high_entropy_share: float = Field(default=1.0, gt=0, le=1)
    """The policy loss covers only this share of the step's tokens, those of the highest entropy."""
    sft_coef: NonNegativeFloat = 0.0
    """Weight of the cross-entropy on data.mixed."""
    reduction: Reduction = "sequence_mean"
    """`sequence_mean` weighs every response alike, `token_mean` every token; `constant` divides by the token limit."""
    replay_groups: NonNegativeInt = 0
    """Groups from earlier steps that join each step's own."""
    replay_max_age: PositiveInt = 4
    """A group is replayed for this many steps after it was sampled."""
    replay_priority: NonNegativeFloat = 1.0
    """A group's chance is its mean absolute advantage to this power; 0 gives all the same."""
    correction: Correction = "token_truncate"
    """Importance weights for the gap between sampler and trainer: per token or per response, capped or masked."""
    correction_limit: float = Field(default=2.0, gt=1)
    """A weight is capped at this; or, in the masking modes, set to 0 above it or below its inverse."""
    kl_coef: NonNegativeFloat = 0.04
    """Weight of the KL to the starting model. At 0 no reference model is loaded, unless your own function needs it."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Where the KL term enters."""
    kl_estimator: KLEstimator = "k3"
    """With x = log p - log p_ref: k1 is x, k2 is x^2 / 2, k3 is exp(-x) - 1 + x."""
    kl_target: PositiveFloat | None = None
    """Adapt `kl_coef` so that the logged `kl` (nats per token) approaches this."""
    kl_horizon: PositiveInt = 10_000
    """The adaptive coefficient moves by at most 20% per this many samples."""
    reference_refresh_every: NonNegativeInt = 0
    """Steps between moves of the reference towards the actor; 0 for none."""
    reference_mix: float = Field(default=0.6, gt=0, le=1)
    """The actor's share in the new reference."""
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
        if not isinstance(values, dict):
            return values
        return PRESETS.get(str(values.get("name")), {}) | values

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, known in (("advantage", ADVANTAGES), ("loss", LOSSES)):
            value = getattr(self, key)
            if value not in known and not is_import_path(value):
                raise ValueError(f"{key}: expected {', '.join(known)} or module:function.{suggestion(value, known)}")
        for is_unused, names, reason in self._unused_fields():
            if is_unused:
                self.refuse_unused(names, reason, PRESETS[self.name])
        if self.kl_coef and (self.kl_in, self.kl_estimator) == ("loss", "k1"):
            raise ValueError("kl_estimator: in the loss, k1 has no gradient on average; take k2 or k3")
        if self.loss in ("gspo", "gmpo") and self.high_entropy_share < 1:
            raise ValueError(f"high_entropy_share: the loss '{self.loss}' has one ratio for all tokens of a response")
        return self

    def _unused_fields(self) -> list[tuple[bool, Sequence[str], str]]:
        """Each entry has a condition, the fields that would be ignored under it, and the reason to give the user."""
        with_advantage = f"with advantage '{self.advantage}'"
        with_loss = f"with loss '{self.loss}'"
        ignores_scale = self.advantage in ("group", "best") and not self.reward_clip
        is_built_in = self.advantage in ADVANTAGES and self.loss in LOSSES
        return [
            (self.advantage != "group", ["std_epsilon"], with_advantage),
            (self.advantage != "best", ["quantiles"], with_advantage),
            (self.advantage == "best", ["whiten_advantages", "advantage_clip", "kl_in"], with_advantage),
            (self.advantage in ADVANTAGES, ["advantage_kwargs"], f"{with_advantage}; it is for your own function"),
            (ignores_scale, ["reward_norm"], f"{with_advantage}, which has no scale"),
            (not self.has_critic, ["gamma", "gae_lambda", "value_clip", "critic_warmup_steps"], "without a critic"),
            (self.loss not in ("ppo", "gspo", "gmpo", "cpgd"), ["clip"], with_loss),
            (self.loss not in ("ppo", "gspo", "gmpo", "cpgd", "cispo"), ["clip_high"], with_loss),
            (self.loss != "ppo", ["dual_clip"], with_loss),
            (self.loss in LOSSES, ["loss_kwargs"], f"{with_loss}; it is for your own function"),
            (self.kl_coef == 0, ["kl_in", "kl_target"], "at kl_coef 0"),
            (self.kl_coef == 0 and is_built_in, _REFERENCE_FIELDS, "at kl_coef 0"),  # else see `check_user_functions`
            (self.kl_target is None, ["kl_horizon"], "without kl_target"),
            (not self.reference_refresh_every, ["reference_mix"], "without reference_refresh_every"),
            (self.correction == "none", ["correction_limit"], "with correction 'none'"),
            (not self.overlong_buffer, ["overlong_penalty"], "without overlong_buffer"),
            (not self.dynamic_sampling, ["max_refills"], "without dynamic_sampling"),
            (not self.replay_groups, ["replay_max_age", "replay_priority"], "without replay_groups"),
        ]

    def needs_groups(self) -> list[str]:
        """The settings that compare a prompt's samples with each other, in words."""
        settings = []
        if self.advantage in ("group", "centred", "leave_one_out", "best"):
            settings.append(f"a group baseline (advantage '{self.advantage}')")
        if self.dynamic_sampling:
            settings.append("dynamic sampling")
        return settings

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    def has_kl_term(self, place: Literal["loss", "reward"], kl_coef: float) -> bool:
        """`kl_coef` is the current coefficient, which the KL controller may have changed."""
        return kl_coef > 0 and self.kl_in == place

    def trains_actor(self, step: int) -> bool:
        """False during the critic's warm-up."""
        return step > self.critic_warmup_steps

    # The methods below import the user's code. Validation calls none, so a stored run opens without that code.

    def user_loss(self) -> UserFunction | None:
        if self.loss in LOSSES:
            return None
        return UserFunction(self.loss, "algorithm.loss", _BASIC_LOSS_INPUTS, _FURTHER_LOSS_INPUTS, self.loss_kwargs)

    def user_advantage(self) -> UserFunction | None:
        if self.advantage in ADVANTAGES:
            return None
        inputs = (_BASIC_ADVANTAGE_INPUTS, _FURTHER_ADVANTAGE_INPUTS)
        return UserFunction(self.advantage, "algorithm.advantage", *inputs, self.advantage_kwargs)

    @property
    def needs_reference(self) -> bool:
        if self.kl_coef > 0:
            return True
        functions = (self.user_loss(), self.user_advantage())
        return any(function is not None and "reference_logprobs" in function.inputs for function in functions)

    def check_user_functions(self) -> None:
        """Refuse a function that cannot be called, and settings for a reference model that nothing needs."""
        self.user_loss()
        self.user_advantage()
        if not self.needs_reference:
            try:
                self.refuse_unused(_REFERENCE_FIELDS, "at kl_coef 0", PRESETS[self.name])
            except ValueError as error:
                raise UserError(f"algorithm.{error}") from None
