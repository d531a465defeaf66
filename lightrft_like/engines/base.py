"""The seam between the experience maker and a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from lightrft_like.data.types import Prompt, Rollout
from lightrft_like.strategies import Learner

Seed = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    seeds: Sequence[Seed]  # one sample each, which depends on nothing else: not the rank, not the batch
    temperature: float  # 0 is greedy


class Engine(ABC):
    @abstractmethod
    def awake(self, actor: Learner) -> AbstractContextManager[None]:
        """Take the actor's current weights, and give the memory back afterwards. All ranks enter together."""

    @abstractmethod
    def submit(self, requests: Sequence[Request]) -> None: ...

    @abstractmethod
    def collect(self) -> dict[Request, list[Rollout]]:
        """Work until some requests have all their samples, and return those; nothing if none is open."""

    def generate(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        self.submit(requests)
        done: dict[Request, list[Rollout]] = {}
        while finished := self.collect():
            done |= finished
        return [done[request] for request in requests]
