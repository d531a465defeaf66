"""The prefix cache: an episode's keys and values between two turns, so that a turn prefills only its new tokens."""

from dataclasses import dataclass

from lightrft_like.data.types import Prompt
from lightrft_like.engines.base import Request
from lightrft_like.models.attention import KeysAndValues


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    prompt: Prompt
    ids: list[int]  # those after the prompt
    keys_and_values: KeysAndValues  # of the prompt and `ids`
    next_position: int

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.ids)


class PrefixCache:
    """Evicts the oldest first, which in time clears ended episodes out. After a miss, a turn is prefilled whole."""

    def __init__(self, max_tokens: int) -> None:
        self._free_tokens = max_tokens
        self._oldest_first: dict[CachedPrefix, None] = {}  # an ordered set
        self._by_prompt: dict[Prompt, list[CachedPrefix]] = {}

    def add(self, prefix: CachedPrefix) -> None:
        self._oldest_first[prefix] = None
        self._by_prompt.setdefault(prefix.prompt, []).append(prefix)
        self._free_tokens -= prefix.length
        while self._free_tokens < 0:
            self._remove(next(iter(self._oldest_first)))

    def take(self, request: Request) -> CachedPrefix | None:
        """Removes and returns the longest prefix of the request. One token must remain, to give the next logits."""
        ids = list(request.begun)
        matches = [
            prefix
            for prefix in self._by_prompt.get(request.prompt, ())
            if len(prefix.ids) < len(ids) and prefix.ids == ids[: len(prefix.ids)]
        ]
        if not matches:
            return None
        longest = max(matches, key=lambda prefix: prefix.length)
        self._remove(longest)
        return longest

    def _remove(self, prefix: CachedPrefix) -> None:
        del self._oldest_first[prefix]
        self._by_prompt[prefix.prompt].remove(prefix)
        self._free_tokens += prefix.length
