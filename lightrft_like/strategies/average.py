"""An exponential moving average of a learner's weights."""

from collections.abc import Callable

from torch import Tensor

from lightrft_like.strategies.base import Learner, State


class MovingAverage:
    """Divided among the ranks as the weights are in a checkpoint, so it resumes under any strategy.

    It covers the weights whose names have the `prefix`. A model that is to compute with it gets them through `assign`.
    """

    def __init__(
        self, learner: Learner, decay: float, assign: Callable[[str, Tensor], None] | None = None, prefix: str = ""
    ) -> None:
        self.learner, self.decay, self.assign, self.prefix = learner, decay, assign, prefix
        self.weights = {name: tensor.clone() for name, tensor in learner.tensors(prefix=prefix).items()}

    def update(self) -> None:
        for name, tensor in self.learner.tensors(prefix=self.prefix).items():
            self.weights[name].lerp_(tensor, 1 - self.decay)
        self._hand_over()

    def state(self) -> State:
        return {"model": self.weights}

    def load_state(self, read: Callable[[State], None]) -> None:
        read(self.state())
        self._hand_over()

    def _hand_over(self) -> None:
        if self.assign:
            for name, whole in self.learner.joined(self.weights, self.prefix):
                self.assign(name, whole)
