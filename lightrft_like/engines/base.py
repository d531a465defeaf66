"""The seam between the experience maker and a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from lightrft_like.data.types import Prompt, Rollout
from lightrft_like.strategies import Runner

Seed = tuple[int, ...]
CPU_CACHE_GB = 2


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    seeds: Sequence[Seed]  # one sample each, which depends on nothing else: not the rank, not the batch
    temperature: float  # 0 is greedy
    begun: Sequence[int] = ()  # tokens that follow the prompt already; requests with one prompt still share that
    limit: int | None = None  # on new tokens, if it is below rollout.max_new_tokens
    hot_start: bool = False  # the first token is drawn as FIRE does, and its log-prob is of that draw
    trains: bool = False  # an update on these samples follows, which may reuse the prefill

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.begun)


class Engine(ABC):
    interruptible = True  # it samples without other ranks or processes, so it can be dropped at any moment
    logprob_gap_causes = (  # when its log-probs differ from the trainer's
        "- shared-prompt attention is wrong for this model at this length: try model.attention plain\n"
        "- rounding, in a model with very large activations: try model.precision fp32"
    )

    alone = property(lambda self: self.interruptible)  # ALIAS
    suspects = property(lambda self: self.logprob_gap_causes)  # ALIAS

    def start(self) -> None:  # noqa: B027 - optional
        """Called when the trainer's models are in place, so that it can size itself by what is left."""

    def close(self) -> None:  # noqa: B027 - optional
        """End any processes, and free the memory for good."""

    @abstractmethod
    def awake(self, model: Runner) -> AbstractContextManager[None]:
        """Take the model's current weights, and give the memory back afterwards. All ranks enter together."""

    @abstractmethod
    def submit(self, requests: Sequence[Request]) -> None: ...

    @abstractmethod
    def collect(self, expecting: bool = False) -> dict[Request, list[Rollout]] | None:
        """Work for a while, and return the requests that now have all their samples.

        Call it until it returns None, even with nothing open: other ranks may need this one. `expecting` says that
        more may be submitted, which makes it return soon, and never with None.
        """

    def generate(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        self.submit(requests)
        done: dict[Request, list[Rollout]] = {}
        while (finished := self.collect()) is not None:
            done |= finished
        return [done[request] for request in requests]
