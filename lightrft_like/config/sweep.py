"""A sweep's configuration: a run's, and one more section."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from lightrft_like.config.base import Section
from lightrft_like.config.commands import TRAINER_CONFIGS, TrainerName
from lightrft_like.config.loading import dotted_fields
from lightrft_like.config.root import Config
from lightrft_like.config.secrets import hidden
from lightrft_like.errors import suggestion


class Range(Section):
    low: int | float
    high: int | float
    log: bool = False
    step: PositiveInt | PositiveFloat | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_bad_log_range = self.log and (self.low <= 0 or self.step)
        if self.low >= self.high or is_bad_log_range:
            raise ValueError("low must be below high; with log, it must be positive, and there is no step")
        return self


class SweepSection(Section):
    space: dict[str, list[Any] | Range] = Field(min_length=1)
    """Dotted keys, each with a list of values or a range, {low, high, log, step}. Whole bounds give whole numbers."""
    command: TrainerName = "train"
    """What each trial runs."""
    search: Literal["grid", "random", "bayes"] = "bayes"
    """`grid` needs lists; `bayes` is Optuna's TPE."""
    trials: PositiveInt | None = None
    """Default: the whole grid, or 20."""
    metric: str = "eval/reward"
    """A trial's result is the last value of this in its metrics."""
    goal: Literal["max", "min"] = "max"
    """Which way is better."""
    prune: bool = False
    """Stop a trial whose metric is worse than the median of the finished ones at the same step."""
    ranks: PositiveInt = 1
    """Above 1, each trial runs under torchrun on this node."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "reward" in self.metric and not TRAINER_CONFIGS[self.command].uses("rewards"):
            raise ValueError(f"metric: `{self.command}` logs no '{self.metric}'; take eval/loss with the goal min")
        known = dict(dotted_fields())
        for key, values in self.space.items():
            if key == "run.output_dir" or not any(key == name or key.startswith(f"{name}.") for name in known):
                raise ValueError(f"space: '{key}' is no setting that can be searched.{suggestion(key, known)}")
            if values == [] or (self.search == "grid" and isinstance(values, Range)):
                raise ValueError(f"space.{key}: give a list of values")
            if isinstance(values, list) and _differ_only_in_secrets(key, values):
                raise ValueError(f"space.{key}: two values differ only in a secret, which a sweep does not store")
        return self


def _differ_only_in_secrets(key: str, values: list[Any]) -> bool:
    real = {repr(value) for value in values}
    masked = {repr(hidden(value, key)) for value in values}
    return len(masked) < len(real)


class SweepConfig(Config):
    sweep: SweepSection
    """What is searched, and how trials are compared."""
    _algorithm: Any = None  # the section as it was given, before its preset filled it in

    @model_validator(mode="wrap")
    @classmethod
    def _keep_algorithm(cls, values: Any, validate: Any) -> Any:
        config = validate(values)
        config._algorithm = values.get("algorithm") if isinstance(values, dict) else config._algorithm
        return config

    def run_tree(self) -> dict[str, Any]:
        """Only what was given, so that each trial's preset and defaults fill in what was left open."""
        return self.dump_with_secrets(exclude={"sweep"}, exclude_unset=True) | {"algorithm": self._algorithm}
