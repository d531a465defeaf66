"""The run section: its folder, its length, and what it saves."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, model_validator

from lightrft_like.config.base import Section, listed


class RunConfig(Section):
    output_dir: str = "out"
    """The folder for the results. Running the same command again resumes from its latest checkpoint."""
    init_from: str | None = None
    """Start from this checkpoint, or from this run's latest: its weights, optimizer, step count and reference."""
    max_steps: PositiveInt | None = None
    """The last step. The data is repeated until then. Default: one pass over the data."""
    seed: NonNegativeInt = 0
    """The seed of the data order, the samples and any new weights."""
    save_every: NonNegativeInt = 20
    """Steps between checkpoints; 0 saves at the end only."""
    keep_checkpoints: PositiveInt = 2
    """How many of the latest checkpoints are kept."""
    keep_best: bool = True
    """Also save and keep the checkpoint with the best evaluation."""
    eval_every: NonNegativeInt = 20
    """Steps between evaluations; 0 evaluates at the start and the end only."""
    save_trajectories: bool = True
    """Write every sample to trajectories/. The report takes its samples from there."""
    save_trajectories_every: PositiveInt = 1
    """Keep only the samples of every so many steps, and those of the first and the last step."""
    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(listed)] = ()
    """Also send the metrics to these; each needs the extra of its name."""
    callbacks: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """Functions, as file.py:name, that get each step's metrics. A true result ends the run there."""

    @model_validator(mode="after")
    def _check_trajectories(self) -> Self:
        if not self.save_trajectories:
            self.refuse_unused(["save_trajectories_every"], "without save_trajectories")
        return self
