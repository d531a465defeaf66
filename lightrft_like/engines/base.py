"""What the trainer asks of an inference engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from lightrft_like.data.types import Prompt, Rollout
from lightrft_like.strategies import Runner

Seed = tuple[int, ...]
CPU_CACHE_GB = 2  # the default size of the KV cache on a CPU


@dataclass(frozen=True, eq=False)
class Request:
    """Asks for a group of samples from one prompt."""

    prompt: Prompt
    seeds: Sequence[Seed]
    """One for each sample. A sample depends on its seed alone, and not on the rank or the batch."""
    temperature: float
    """0 is greedy."""
    begun: Sequence[int] = ()
    """Tokens that already follow the prompt, such as an episode's earlier turns.

    They are kept apart from it, so that requests with the same prompt can share its KV cache.
    """
    limit: int | None = None
    """The most new tokens, if that is below `rollout.max_new_tokens`."""
    hot_start: bool = False
    """FIRE: draw the first token at `rollout.first_token_temperature`, and report the log-prob of that draw."""
    trains: bool = False
    """An update on these samples follows, and may reuse the prompt's prefill."""

    @property
    def length(self) -> int:
        """The tokens before the first new one."""
        return len(self.prompt.ids) + len(self.begun)


class Engine(ABC):
    """Each rank has one. The trainer calls `start` once and `close` at the end, and in between, for each rollout::

        with engine.awake(actor):  # weight sync
            engine.submit(requests)
            while (finished := engine.collect()) is not None:
                ...

    To wrap a sampler of your own, `SimpleEngine` is the shorter way.
    """

    name: str
    """How the log and error messages call it."""
    interruptible = True
    """It samples without other ranks or processes, so a signal may interrupt it at any line."""
    logprob_gap_causes = (
        "- shared-prompt attention is wrong for this model at this length: try model.attention plain\n"
        "- rounding, in a model with very large activations: try model.precision fp32"
    )
    """Shown when its log-probs differ from the trainer's."""

    def start(self) -> None:  # noqa: B027 - optional
        """Called once the trainer's models are loaded, so that the engine can size itself by the memory left."""

    def close(self) -> None:  # noqa: B027 - optional
        """Ends the engine's processes, and frees its memory for good."""

    @abstractmethod
    def awake(self, model: Runner) -> AbstractContextManager[None]:
        """On entry, takes the model's current weights. On exit, frees memory for training. All ranks enter together."""

    @abstractmethod
    def submit(self, requests: Sequence[Request]) -> None:
        """Queues requests. It may be called again while earlier ones are unfinished."""

    @abstractmethod
    def collect(self, expecting: bool = False) -> dict[Request, list[Rollout]] | None:
        """Samples for a while, and returns the requests that now have all their samples, or None when all is done.

        A rank calls it until it returns None, even without requests of its own, since other ranks may share its
        engine. `expecting` says that more requests may come. The call then returns soon, and never returns None.
        """

    def generate(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        """Submits the requests and waits for the samples of each."""
        self.submit(requests)
        rollouts: dict[Request, list[Rollout]] = {}
        while (finished := self.collect()) is not None:
            rollouts |= finished
        return [rollouts[request] for request in requests]
