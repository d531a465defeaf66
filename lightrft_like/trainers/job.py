"""What every trainer is built from, and the interface that the loop drives."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lightrft_like.config import Config
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.feed import Feed
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Example
from lightrft_like.data.validation import Survey
from lightrft_like.distributed import World, watchdog
from lightrft_like.errors import TrainingError
from lightrft_like.models.loading import ModelLoader
from lightrft_like.runs.folder import Record
from lightrft_like.strategies import InitialWeights, Learner, MovingAverage, Runner, Strategy

_SMALLER_PASS = (
    "lower strategy.max_tokens_per_batch, set model.gradient_checkpointing, or shard with strategy.name fsdp"
)
_SMALLER_ENGINE = "lower rollout.memory_fraction, rollout.cache_gb or strategy.max_tokens_per_batch"
_REMEDIES = {
    "load": "shard with strategy.name fsdp, use more ranks, or set strategy.offload or model.lora_rank",
    "data": "lower the media limits in data.media or model.processor_kwargs",
    "sample": _SMALLER_ENGINE,
    "eval": _SMALLER_ENGINE,
    "reward": "have the reward function work in smaller batches",
}


@dataclass
class Job:
    command: str
    config: Config
    world: World
    strategy: Strategy
    pretrained: Pretrained
    train: Dataset
    eval: Dataset
    mixed: Dataset
    last_step: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # of the current step's phases

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with watchdog.activity("phase", f"the {name} phase"):
                yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise TrainingError(
                    f"out of memory in the {name} phase; {_REMEDIES.get(name, _SMALLER_PASS)}"
                ) from error
            raise
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds[f"{name}_seconds"] = self.seconds.get(f"{name}_seconds", 0.0) + time.perf_counter() - start


class Trainer(ABC):
    rows_per_step: int
    learners: dict[str, Learner]  # "actor" is the result

    def __init__(self, job: Job) -> None:
        self.job = job
        self.state: dict[str, Any] = {}  # small values that a resume needs, as JSON
        self.averages: dict[str, MovingAverage] = {}  # a checkpoint holds these and the learners

    def check_row(self, role: str, example: Example) -> None:  # noqa: B027 - optional
        """Raise RowError if this trainer cannot use the row."""

    def check_data(self, role: str, survey: Survey) -> None:  # noqa: B027 - optional
        """Raise UserError if this trainer cannot use the data as a whole."""

    @abstractmethod
    def load(self, models: ModelLoader) -> None:
        """Load the models, now that the input has passed."""

    def load_reference(self, models: ModelLoader) -> Runner:
        job = self.job
        return (
            InitialWeights(self.learners["actor"])
            if job.config.model.trains_part
            else job.strategy.frozen(models.actor())
        )

    def experience(self) -> Any:  # noqa: B027 - optional
        """What a resume needs beside `state`, as JSON. Only a step that is sure to finish may change it."""

    def restore(self, checkpoint: Path) -> None:  # noqa: B027 - optional
        """Take up the `experience` of a checkpoint."""

    def close(self) -> None:  # noqa: B027 - optional
        """End whatever `load` started."""

    @abstractmethod
    def step(self, step: int, feed: Feed) -> tuple[Record, list[Record]]:
        """Train on rows from the feed. Returns the step's metrics, and this rank's trajectories."""

    @abstractmethod
    def evaluate(self, step: int, rows: Sequence[int]) -> Record: ...

    @abstractmethod
    def score(self, evaluation: Record) -> float | None:
        """Higher is better."""
