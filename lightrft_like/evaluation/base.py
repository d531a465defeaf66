"""The interface that `eval` drives. Each kind of model has its own evaluator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from statistics import fmean

from lightrft_like.algorithms.accuracy import share_interval
from lightrft_like.config.inference import EvalConfig
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.types import Example, Group
from lightrft_like.data.validation import ValidatedRows
from lightrft_like.distributed import World
from lightrft_like.distributed.phases import PhaseTimer
from lightrft_like.runs.files import Record

RowLines = list[Record]  # one row's lines of samples.jsonl


class Evaluator(ABC):
    rows_per_item = 1  # rows of the data set for each row of the user's file

    def __init__(self, config: EvalConfig, dataset: Dataset, world: World) -> None:
        self.config = config
        self.dataset = dataset
        self.world = world
        self.pretrained = dataset.encoder.pretrained
        self.timer = PhaseTimer(world.device)
        self.on_finished: Callable[[int], None] = lambda rows: None  # told how many more rows are done

    def check_row(self, example: Example) -> None:  # noqa: B027 - optional
        """Raise RowError if it cannot be evaluated."""

    @abstractmethod
    def load(self, validated: ValidatedRows) -> None:
        """Load the models, now that the input has passed."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def measure(self, groups: list[Group]) -> list[RowLines]:
        """Run the model on this rank's rows. All ranks call it together."""

    @abstractmethod
    def summary(self, rows: list[RowLines]) -> Record:
        """The figures for these rows, whose lines no longer hold their text."""

    def logged_metrics(self) -> Record:
        """The means of what the rewards have logged. All ranks call it together."""
        return {}


def estimate(name: str, shares: Sequence[float]) -> Record:
    """The mean of the questions' shares with its 95% interval, or nothing if there is no question."""
    if not shares:
        return {}
    return {name: fmean(shares), f"{name}_interval": list(share_interval(shares))}
