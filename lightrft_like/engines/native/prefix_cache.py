"""The keys and values of episodes between two turns, so that a turn pays only for the tokens that are new."""

from dataclasses import dataclass

from lightrft_like.data.types import Prompt
from lightrft_like.engines.base import Request
from lightrft_like.models.attention import KeysAndValues


@dataclass(frozen=True, eq=False)
class Parked:
    prompt: Prompt
    ids: list[int]  # after the prompt
    cached: KeysAndValues  # of the prompt and `ids`
    position: int  # of the next token

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.ids)


class Parking:
    """The oldest leave first, as those of ended episodes do in time. A turn that finds nothing is prefilled whole."""

    def __init__(self, tokens: int) -> None:
        self.room = tokens
        self._by_age: dict[Parked, None] = {}
        self._by_prompt: dict[Prompt, list[Parked]] = {}

    def add(self, parked: Parked) -> None:
        self._by_age[parked] = None
        self._by_prompt.setdefault(parked.prompt, []).append(parked)
        self.room -= parked.length
        while self.room < 0:
            self._remove(next(iter(self._by_age)))

    def take(self, request: Request) -> Parked | None:
        """The longest that the request continues."""
        begun = list(request.begun)
        fitting = [p for p in self._by_prompt.get(request.prompt, ()) if p.ids == begun[: len(p.ids)] != begun]
        if parked := max(fitting, key=lambda own: own.length, default=None):
            self._remove(parked)
        return parked

    def _remove(self, parked: Parked) -> None:
        del self._by_age[parked]
        self._by_prompt[parked.prompt].remove(parked)
        self.room += parked.length
