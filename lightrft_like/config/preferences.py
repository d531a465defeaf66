"""The sections of the trainers that learn from preference pairs."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from lightrft_like.config.base import Section, listed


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
    loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """`ipo` compares mean log-ratios per token, the others their sums."""
    beta: PositiveFloat = 0.1
    """Larger values hold the model closer to the one that it started from."""
