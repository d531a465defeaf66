"""Two metrics of a response's text: how much it repeats itself, and how often it reflects ("wait", "actually")."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_NGRAM = 4
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)  # odd, with its bits well mixed
_PHRASES = ("wait", "actually", "mistake", "wrong", "correction", "rethink", "let me think", "let me reconsider")
# Each pattern starts with its letters and looks back for the word's boundary, since `re` finds such a start quickly.
_PATTERNS = {phrase: re.compile(rf"{phrase}\b(?<!\w{phrase})") for phrase in _PHRASES}


def repetition(ids: Sequence[int]) -> float:
    """The share of its 4-grams of tokens that have occurred earlier in it."""
    count = len(ids) - _NGRAM + 1
    if count <= 0:
        return 0.0
    tokens = np.fromiter(ids, np.int64, len(ids)).view(np.uint64)
    hashes = np.zeros(count, np.uint64)  # of 64 bits, so that different n-grams practically never share one
    for offset in range(_NGRAM):
        hashes = hashes * _HASH_BASE + tokens[offset : offset + count]
    hashes.sort()
    return int(np.count_nonzero(hashes[1:] == hashes[:-1])) / count


def reflections(text: str, turns: Sequence[Mapping[str, Any]]) -> int:
    """The number of phrases that signal second thoughts. In an episode, it counts over all of the model's turns."""
    assistant_turns = [turn["content"] for turn in turns if turn["role"] == "assistant"]
    lowered = "\n".join(assistant_turns or [text]).lower()
    return sum(len(pattern.findall(lowered)) for phrase, pattern in _PATTERNS.items() if phrase in lowered)
