"""Two habits that training can build up in a response: repeating itself, and second thoughts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_RUN = 4
_SECOND_THOUGHTS = re.compile(r"\b(?:let me (?:think|reconsider)|actually|wait|correction|mistake|wrong|rethink)\b")


def repetition(ids: Sequence[int]) -> float:
    """The share of the runs of four tokens that have occurred before."""
    runs = len(ids) - _RUN + 1
    return 1 - len(set(zip(*(ids[start:] for start in range(_RUN)), strict=False))) / runs if runs > 0 else 0.0


def reflections(text: str, turns: Sequence[Mapping[str, Any]]) -> int:
    """In an episode, over all of the model's own turns."""
    said = [turn["content"] for turn in turns if turn["role"] == "assistant"] or [text]
    return sum(len(_SECOND_THOUGHTS.findall(own.lower())) for own in said)
