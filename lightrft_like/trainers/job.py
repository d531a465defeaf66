"""What every trainer is built from, and the interface that the loop drives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from lightrft_like.config.commands import TrainerConfig
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.feed import Feed
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Example
from lightrft_like.data.validation import ValidatedRows
from lightrft_like.distributed import World
from lightrft_like.distributed.phases import PhaseTimer
from lightrft_like.models.loading import ModelLoader
from lightrft_like.runs.files import Record
from lightrft_like.strategies import InitialWeights, Learner, MovingAverage, Runner, Strategy

if TYPE_CHECKING:
    from lightrft_like.experience.maker import ExperienceMaker


@dataclass(frozen=True)
class Job:
    """What exists before any weights are loaded. A trainer hands each of its parts only what that part needs."""

    config: TrainerConfig
    world: World
    strategy: Strategy
    timer: PhaseTimer
    pretrained: Pretrained
    train: Dataset
    eval: Dataset
    mixed: Dataset


class Trainer(ABC):
    """The loop calls `check_row` and `check_data`, `plan_steps` and `load`, and then `step` again and again."""

    rows_per_step: int
    learners: dict[str, Learner]  # the models that train; "actor" is the result
    reference: Runner | None = None  # if its loss compares the actor with the model that it started from
    experience_maker: "ExperienceMaker | None" = None  # if the trainer generates
    last_step = 0  # `plan_steps` sets it

    def __init__(self, job: Job) -> None:
        self.job = job
        self.state: dict[str, Any] = {}  # small values that a resume needs, as JSON
        self.averages: dict[str, MovingAverage] = {}  # a checkpoint holds these and the learners

    def check_row(self, role: str, example: Example) -> None:  # noqa: B027 - optional
        """Raise RowError if this trainer cannot use the row. `role` is train, eval or mixed."""

    def check_data(self, role: str, validated: ValidatedRows) -> None:  # noqa: B027 - optional
        """Raise UserError if this trainer cannot use the data as a whole."""

    def plan_steps(self, rows_in_one_pass: int) -> None:
        self.last_step = self.job.config.run.max_steps or math.ceil(rows_in_one_pass / self.rows_per_step)

    def load(self, models: ModelLoader) -> None:
        """Load the models, now that the input has passed its checks."""
        self.learners = {"actor": self.job.strategy.learner(self.load_actor(models), self.job.config.optim)}

    def load_actor(self, models: ModelLoader) -> nn.Module:
        """The model that becomes the result, before the strategy shards it."""
        return models.actor(self.job.strategy.dtype)

    def load_reference(self, models: ModelLoader) -> Runner:
        if self.job.config.model.trains_part:  # most weights are still the first ones, so no second copy is needed
            return InitialWeights(self.learners["actor"])
        return self.job.strategy.frozen(models.actor())

    def experience(self) -> Any:  # noqa: B027 - optional
        """What a resume needs beside `state`, as JSON. Only a step that is sure to finish may change it."""

    def restore(self, checkpoint: Path) -> None:  # noqa: B027 - optional
        """Read back the `experience` of a checkpoint."""

    def close(self) -> None:  # noqa: B027 - optional
        """Stop the engines and threads that the trainer has started."""

    @abstractmethod
    def step(self, step: int, feed: Feed) -> tuple[Record, list[Record]]:
        """Train on rows from the feed. Returns the step's metrics, and this rank's trajectories."""

    @abstractmethod
    def evaluate(self, step: int, rows: Sequence[int]) -> Record:
        """The metrics on these rows of the held-out data, each named eval/..."""

    @abstractmethod
    def checkpoint_metric(self, evaluation: Record) -> float | None:
        """The number by which the best checkpoint is chosen. Higher is better."""
