"""A reward for free-form answers."""

import re


def word_overlap(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """The F1 score between the words of the reply and those of the row's own answer."""
    scores = []
    for completion, reference in zip(completions, answer, strict=True):
        said, wanted = (set(re.findall(r"\w+", text.lower())) for text in (completion[-1]["content"], reference))
        scores.append(2 * len(said & wanted) / max(1, len(said) + len(wanted)))
    return scores
