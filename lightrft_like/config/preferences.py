"""The sections of the trainers that learn from preference pairs or from scored samples."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from lightrft_like.config.base import Section, listed
from lightrft_like.config.importing import is_import_path
from lightrft_like.config.user_functions import FunctionName, FunctionOptions, UserFunction
from lightrft_like.errors import suggestion

DPO_LOSSES = ("sigmoid", "hinge", "ipo")
_DPO_LOSS_INPUTS = (
    "chosen_logprobs",
    "rejected_logprobs",
    "reference_chosen_logprobs",
    "reference_rejected_logprobs",
    "chosen_lengths",
    "rejected_lengths",
    "beta",
)


class RewardModelConfig(Section):
    heads: Annotated[tuple[str, ...], BeforeValidator(listed), Field(min_length=1)] = ("preference",)
    """One score for each of these labels of the data, such as [preference, alignment, coherence]."""
    pooling: Literal["last", "attention"] = "last"
    """Read the last token's state, or a learned average over all tokens."""
    layer: int = -1
    """Read the states after this decoder layer, counted from 1 or back from -1. Later layers are dropped."""
    margin: NonNegativeFloat = 0.0
    """The winner should lead by this much, plus the row's own `margin`."""
    centring: NonNegativeFloat = 0.0
    """Weight of (r1 + r2)^2, which keeps the scores around 0."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.heads)) < len(self.heads):
            raise ValueError("heads: a name is given twice")
        if self.layer == 0:
            raise ValueError("layer: layers count from 1, or back from -1")
        return self


class DpoConfig(Section):
    loss: FunctionName = "sigmoid"
    """sigmoid, hinge, ipo (which compares means per token instead of sums), or your own module:function."""
    loss_kwargs: FunctionOptions = {}
    """Further keyword arguments for your own loss."""
    beta: PositiveFloat = 0.1
    """Larger values hold the model closer to the one that it started from."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.loss in DPO_LOSSES:
            self.refuse_unused(["loss_kwargs"], f"with loss '{self.loss}'; it is for your own function")
        elif not is_import_path(self.loss):
            known = ", ".join(DPO_LOSSES)
            raise ValueError(f"loss: expected {known} or module:function.{suggestion(self.loss, DPO_LOSSES)}")
        return self

    def user_loss(self) -> UserFunction | None:
        """This imports the user's code. Validation does not, so that a stored run opens without that code."""
        if self.loss in DPO_LOSSES:
            return None
        return UserFunction(self.loss, "dpo.loss", _DPO_LOSS_INPUTS, ["log_metric"], self.loss_kwargs)


class IlqlConfig(Section):
    expectile: float = Field(default=0.7, ge=0.5, lt=1)
    """V learns this expectile of Q: 0.5 is the data's mean, and towards 1 it is the best action that the data has."""
    gamma: float = Field(default=0.99, gt=0, le=1)
    """The discount of later rewards, per token."""
    cql_coef: NonNegativeFloat = 0.1
    """Weight of the term that keeps Q low on actions that the data lacks."""
    awac_coef: NonNegativeFloat = 1.0
    """Weight of the language model's own cross-entropy."""
    awac_beta: NonNegativeFloat = 0.0
    """Each token's cross-entropy is weighted by exp(awac_beta * (Q - V)); at 0 the model imitates the data."""
    target_every: PositiveInt = 5
    """Steps between updates of the target Q heads."""
    target_rate: float = Field(default=0.1, gt=0, le=1)
    """The share of the trained Q heads in each such update (Polyak averaging)."""
    guidance: NonNegativeFloat = 1.0
    """In decoding, this times Q - V is added to the logits."""
