"""Built-in rewards that need only text. Each gives 1 or 0, or None where the row has no key."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightrft_like.answers import concluded_answer, conclusion, final_answer, read_verdict, responses_of
from lightrft_like.rewards.matching.keys import references_of
from lightrft_like.rewards.matching.options import OptionKey, option_keys, options_of, several_letters
from lightrft_like.rewards.matching.picks import option_in
from lightrft_like.rewards.matching.text import bare, comparable


@dataclass(frozen=True)
class Row:
    """What a grader knows of the question that a completion answers."""

    answer: Any
    choices: Sequence[Any] | None
    columns: Mapping[str, Any]


def rows_of(answer: Sequence[Any], choices: Sequence[Any] | None, columns: Mapping[str, Any]) -> list[Row]:
    """A reward function's keyword arguments, row by row."""
    per_row = {name: cells for name, cells in columns.items() if isinstance(cells, list) and len(cells) == len(answer)}
    options = [None] * len(answer) if choices is None else choices
    return [
        Row(key, row_options, {name: cells[index] for name, cells in per_row.items()})
        for index, (key, row_options) in enumerate(zip(answer, options, strict=True))
    ]


def think_format(completions: Sequence[Any], **columns: Any) -> list[float]:
    """One <think> block that opens the response and is not empty, then something after it."""
    scores = []
    for response in responses_of(completions, columns):
        before, _, rest = response.partition("<think>")
        reasoning, _, answer = rest.partition("</think>")
        one_block = response.count("<think>") == response.count("</think>") == 1
        scores.append(float(one_block and not before.strip() and bool(reasoning.strip()) and bool(answer.strip())))
    return scores


def exact_match(completions: Sequence[Any], answer: Sequence[Any], **columns: Any) -> list[float | None]:
    """The marked answer, or else the whole response, equals the key but for case, spacing and a full stop."""
    scores: list[float | None] = []
    for response, key in zip(responses_of(completions, columns), answer, strict=True):
        accepted = {comparable(reference) for reference in references_of(key)}
        if accepted and isinstance(key, str):
            accepted.add(comparable(key))  # what looks like a list of alternatives may be the answer itself
        scores.append(float(comparable(concluded_answer(response)) in accepted) if accepted else None)
    return scores


def choice(
    completions: Sequence[Any], answer: Sequence[Any], choices: Sequence[Any] | None = None, **columns: Any
) -> list[float | None]:
    """The response picks the right option, by letter or by text. The key is a letter, a text or an index."""
    pairs = zip(responses_of(completions, columns), rows_of(answer, choices, columns), strict=True)
    return [choice_score(conclusion(response), row) for response, row in pairs]


def choice_score(text: str, row: Row) -> float | None:
    """`text` is what follows the response's reasoning."""
    options = options_of(row.choices)
    keys = option_keys(row.answer, options, row.columns)
    for key in keys:
        if key.problem:  # the commands refuse such a row before they start, but other callers get here
            warnings.warn(f"{key.problem}. It is read as a text here.", stacklevel=2)
    return float(any(_picks(text, key, options) for key in keys)) if keys else None


def _picks(text: str, key: OptionKey, options: list[str]) -> bool:
    answer = bare(final_answer(text))
    if key.index is None:  # the key names several options, or none
        if letters := several_letters(key.text, options):
            return several_letters(answer, options) == letters
        return comparable(answer) == comparable(key.text)
    if not options:
        return answer == key.text or option_in(text, options) == key.index
    # Where the right option is the note D, the answer D is right, although it is also another option's letter.
    if answer == key.text == options[key.index]:
        return True
    picked = option_in(text, options)
    return picked is not None and options[picked] == options[key.index]  # an option may be listed twice


def verdict(completions: Sequence[Any], answer: Sequence[Any], **columns: Any) -> list[float | None]:
    """A judge's verdict equals the key, which is 1, 2 or a tie in any of the same spellings."""
    scores: list[float | None] = []
    for response, key in zip(responses_of(completions, columns), answer, strict=True):
        accepted = {read_verdict(reference) for reference in references_of(key)} - {None}
        scores.append(float(read_verdict(response) in accepted) if accepted else None)
    return scores
