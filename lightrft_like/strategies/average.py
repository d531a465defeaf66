"""An exponential moving average of a learner's weights."""

from collections.abc import Callable

from lightrft_like.strategies.base import Learner, State


class MovingAverage:
    """Divided among the ranks as the weights are in a checkpoint, so it resumes under any strategy."""

    def __init__(self, learner: Learner, decay: float) -> None:
        self.learner, self.decay = learner, decay
        self.weights = {name: tensor.clone() for name, tensor in learner.tensors().items()}

    def update(self) -> None:
        for name, tensor in self.learner.tensors().items():
            self.weights[name].lerp_(tensor, 1 - self.decay)

    def state(self) -> State:
        return {"model": self.weights}

    def load_state(self, read: Callable[[State], None]) -> None:
        read(self.state())
