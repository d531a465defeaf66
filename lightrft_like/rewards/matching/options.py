"""Which option a multiple-choice key names."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightrft_like.rewards.matching.keys import UnusableKey, references_of
from lightrft_like.rewards.matching.picks import letters_for, option_with_text, picked_option
from lightrft_like.rewards.matching.text import bare

READING_COLUMN = "answer_is"
_READINGS = ("text", "letter", "index")
# Columns that identify a well-known set, and how that set writes its keys. They decide only between readings that fit.
_KNOWN_SETS = (
    ({"sub-category", "task"}, "text"),  # MMAU
    ({"question_type", "answer_type"}, "text"),  # MathVista
    ({"options", "subject", "level"}, "letter"),  # MATH-Vision
    ({"options", "subfield"}, "letter"),  # MMMU
    ({"options", "answer_index"}, "letter"),  # MMLU-Pro
    ({"question", "subject"}, "index"),  # MMLU and ScienceQA
)
_OPTION_LABEL = re.compile(r"\(?([A-Z])[).:] ?(?=.)")


@dataclass(frozen=True)
class OptionKey:
    index: int | None  # None if the key names no single option
    text: str
    problem: str | None = None  # why the row should be refused


def options_of(choices: Sequence[Any] | None) -> list[str]:
    """The options' texts, without the labels that some sets put before them."""
    options = [] if choices is None else [bare(str(option)) for option in choices]
    labels = list(filter(None, map(_OPTION_LABEL.match, options)))
    if len(labels) == len(options) and "".join(label[1] for label in labels) == letters_for(options):
        return [bare(option[label.end() :]) for option, label in zip(options, labels, strict=True)]
    return options


def option_keys(answer: Any, options: list[str], columns: Mapping[str, Any]) -> list[OptionKey]:
    """One for each accepted answer. `columns` are the row's other cells."""
    is_an_option = isinstance(answer, str) and bare(answer) in options  # even if it looks like a list
    references = [answer] if is_an_option else references_of(answer)
    return [_option_key(bare(reference), options, columns) for reference in references]


def several_letters(text: str, options: list[str]) -> set[str] | None:
    """The letters in an answer such as AC or "A, C", to a question with several right options."""
    letters = re.sub(r"\band\b|[ ,;()和]", "", text)
    return set(letters) if len(letters) > 1 and set(letters) <= set(letters_for(options)) else None


def _option_key(key: str, options: list[str], columns: Mapping[str, Any]) -> OptionKey:
    """A key such as 2 or A can be read in several ways. `answer_is` decides, or else the columns of a known set."""
    readings = _readings(key, options)
    if declared := columns.get(READING_COLUMN):
        if declared not in _READINGS:
            raise UnusableKey(f"'{READING_COLUMN}' must be one of {', '.join(_READINGS)}, not {declared!r:.60}")
        if declared in readings:
            return OptionKey(readings[declared], key)
        if readings:
            raise UnusableKey(f"'{READING_COLUMN}' says that {key!r:.60} is an option's {declared}, but it is not")
    if not readings:
        index = picked_option(key, options, whole=True)  # such as "(B)" or "B. green"
        if index is not None or not options or several_letters(key, options):
            return OptionKey(index, key)
        problem = f"the answer {key!r:.60} is not the text, the letter or the index from 0 of any of the choices"
        return OptionKey(None, key, f"{problem} {options!r:.200}")
    first, *others = readings.values()
    if all(options[index] == options[first] for index in others):
        return OptionKey(first, key)
    filled = {name for name, value in columns.items() if value is not None}
    for names, reading in _KNOWN_SETS:
        if names <= filled and reading in readings:
            return OptionKey(readings[reading], key)
    return OptionKey(first, key, _ambiguity(key, readings, options))


def _readings(key: str, options: list[str]) -> dict[str, int]:
    """The option that the key names if it is a text, a letter or an index, for those of the three that fit."""
    letters = letters_for(options)
    readings = {}
    is_letter = len(key) == 1 and key in letters
    # A capital letter is not the text of an option that has it in lower case.
    if (not is_letter or key in options) and (index := option_with_text(key, options)) is not None:
        readings["text"] = index
    if is_letter:
        readings["letter"] = letters.index(key)
    if re.fullmatch(r"[0-9]{1,3}", key) and int(key) < (len(options) or len(letters)):
        readings["index"] = int(key)
    return readings


def _ambiguity(key: str, readings: dict[str, int], options: list[str]) -> str:
    labels = {reading: f"({string.ascii_uppercase[index % 26]})" for reading, index in readings.items()}
    meanings = [f"as its {reading} it names {labels[reading]} {options[i]!r:.40}" for reading, i in readings.items()]
    return (
        f"the answer {key} could be an option's {' or '.join(readings)}: {', and '.join(meanings)}. "
        f"Write it as {' or '.join(labels.values())}, "
        f"or add a column '{READING_COLUMN}' that holds {' or '.join(map(repr, readings))}"
    )
