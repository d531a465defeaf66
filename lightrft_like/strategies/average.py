"""An exponential moving average of a learner's weights."""

from collections.abc import Callable

from torch import Tensor

from lightrft_like.strategies.base import Learner, State


class MovingAverage:
    """Covers the learner's weights whose names start with `prefix`.

    It is divided among the ranks as the weights are in a checkpoint, so it resumes under any strategy. After each
    change, `assign` gets every averaged tensor whole, for a model that computes with the average.
    """

    def __init__(
        self, learner: Learner, decay: float, assign: Callable[[str, Tensor], None] | None = None, prefix: str = ""
    ) -> None:
        self.learner = learner
        self.decay = decay
        self.assign = assign
        self.prefix = prefix
        self.weights = {name: tensor.clone() for name, tensor in learner.tensors(prefix=prefix).items()}

    def update(self) -> None:
        for name, tensor in self.learner.tensors(prefix=self.prefix).items():
            self.weights[name].lerp_(tensor, 1 - self.decay)
        self._assign_all()

    def state(self) -> State:
        return {"model": self.weights}

    def load_state(self, read: Callable[[State], None]) -> None:
        read(self.state())
        self._assign_all()

    def _assign_all(self) -> None:
        if self.assign:
            for name, full in self.learner.full_tensors(self.weights, self.prefix):
                self.assign(name, full)
