"""Two habits that training can build up in a response: repeating itself, and second thoughts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_RUN = 4
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)  # odd, with its bits well mixed
_PHRASES = ("wait", "actually", "mistake", "wrong", "correction", "rethink", "let me think", "let me reconsider")
# Each pattern starts with its letters and looks back for the word's boundary, since `re` finds such a start quickly.
_SECOND_THOUGHTS = {phrase: re.compile(rf"{phrase}\b(?<!\w{phrase})") for phrase in _PHRASES}


def repetition(ids: Sequence[int]) -> float:
    """The share of the runs of four tokens that have occurred before."""
    runs = len(ids) - _RUN + 1
    if runs <= 0:
        return 0.0
    tokens = np.fromiter(ids, np.int64, len(ids)).view(np.uint64)
    hashes = np.zeros(runs, np.uint64)  # of 64 bits, so that different runs practically never share one
    for offset in range(_RUN):
        hashes = hashes * _HASH_BASE + tokens[offset : offset + runs]
    hashes.sort()
    return int(np.count_nonzero(hashes[1:] == hashes[:-1])) / runs


def reflections(text: str, turns: Sequence[Mapping[str, Any]]) -> int:
    """In an episode, over all of the model's own turns."""
    own_turns = [turn["content"] for turn in turns if turn["role"] == "assistant"]
    said = "\n".join(own_turns or [text]).lower()
    return sum(len(pattern.findall(said)) for phrase, pattern in _SECOND_THOUGHTS.items() if phrase in said)
