"""The `accuracy` reward, which grades each row by its kind; checks of keys; and the vote among answers."""

import re
import string
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from statistics import fmean
from typing import Any, Literal

from lightrft_like.answers import concluded_answer, conclusion, response_of, responses_of
from lightrft_like.rewards import maths, rules
from lightrft_like.rewards.matching.keys import UnusableKey, references_of
from lightrft_like.rewards.matching.options import option_keys, options_of
from lightrft_like.rewards.matching.picks import option_in
from lightrft_like.rewards.matching.quantities import MAX_LENGTH, quantity_of, tidied
from lightrft_like.rewards.matching.text import comparable, normal
from lightrft_like.rewards.matching.units import measure
from lightrft_like.rewards.matching.values import final_value, has_words, stated_value

Kind = Literal["choice", "math", "text"]
_FORMULA = re.compile(r"[\d\\^=+]|^-?[a-z](?: ?[-/*] ?[a-z])++$|^-[a-z]$")
_CODE = re.compile(r"[A-Z]++-?\d[A-Za-z\d]*+|[A-Z]\++")  # H2O, B-52 or C++
_GRADER_OF: dict[Kind, Callable[..., Any]] = {"choice": rules.choice, "math": maths.math, "text": rules.exact_match}


def kind_of(answer: Any, choices: Sequence[Any] | None) -> Kind:
    references = references_of(answer)
    if (choices is not None and len(choices)) or (references and all(map(maths.is_letter, references))):
        return "choice"
    return "math" if any(map(_is_mathematical, references)) else "text"


@lru_cache(4096)  # a group has one key
def _is_mathematical(reference: str) -> bool:
    """A number, a quantity or a formula, but not a name with a number in it, such as Apollo 11 or 12 Monkeys."""
    if stated_value(reference):
        return True
    if len(reference) > MAX_LENGTH:
        return False
    quantity = quantity_of(tidied(reference))
    if quantity.unit[:1].isupper() and not measure(quantity.unit):
        return False
    formula = re.sub(r"\b(?:or|and)\b", ",", quantity.expression)
    return bool(_FORMULA.search(formula)) and not _CODE.fullmatch(formula) and not has_words(formula)


def accuracy(
    completions: Sequence[Any],
    answer: Sequence[Any],
    choices: Sequence[Any] | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    **columns: Any,
) -> list[float | None]:
    """`choice` for a row with options or a letter, `math` for a number or a formula, and else `exact_match`."""
    responses, rows = responses_of(completions, columns), rules.rows_of(answer, choices, columns)
    kinds = [kind_of(row.answer, row.choices) for row in rows]
    scores: dict[int, float | None] = {}
    for kind in set(kinds):
        indices = [index for index in range(len(rows)) if kinds[index] == kind]
        graded = _grade(_GRADER_OF[kind], [responses[i] for i in indices], [rows[i] for i in indices], log_metric)
        scores.update(zip(indices, graded, strict=True))
    return [scores[index] for index in range(len(rows))]


GRADERS = (accuracy, maths.math, rules.choice, rules.exact_match, rules.verdict)


def _grade(
    grader: Callable[..., Any],
    responses: list[str],
    rows: list[rules.Row],
    log_metric: Callable[[str, float], None] | None = None,
) -> list[float | None]:
    """Call a grader on some rows of a batch."""
    # The prompts are left out, since the responses already have the <think> tag that a prompt may have held.
    names = {name for row in rows for name in row.columns} - {"completions", "prompts", "rendered_prompts"}
    arguments: dict[str, Any] = {name: [row.columns.get(name) for row in rows] for name in names}
    arguments["answer"] = [row.answer for row in rows]
    arguments["choices"] = [row.choices for row in rows]
    arguments["log_metric"] = log_metric
    return grader(responses, **arguments)


def key_problem(
    function: Callable[..., Any], answer: Any, choices: Sequence[Any] | None, columns: Mapping[str, Any] | None = None
) -> str | None:
    """Why a built-in grader cannot use a row's key. The row's `columns` may tell how its key is to be read."""
    if function not in GRADERS:
        return None
    try:
        references_of(answer)  # raises if it is a dict without a known field
        options = _options_read_by(function, choices)
        keys = option_keys(answer, options, columns or {}) if options else []
    except UnusableKey as error:
        return str(error)
    return next((key.problem for key in keys if key.problem), None)


def _options_read_by(grader: Callable[..., Any], choices: Sequence[Any] | None) -> list[str]:
    return [] if grader in (rules.exact_match, rules.verdict) else options_of(choices)


def keys_failing_themselves(
    function: Callable[..., Any],
    answers: Sequence[Any],
    choices: Sequence[Any] | None,
    columns: Sequence[Mapping[str, Any]] | None = None,
) -> list[int]:
    """The rows whose own key, given as the response, does not earn 1. Rows without a key are left out."""
    if function not in GRADERS:
        return []
    failing = set()
    trials: list[tuple[int, rules.Row, str]] = []  # a row may have several accepted answers
    for index, answer in enumerate(answers):
        row = rules.Row(answer, None if choices is None else choices[index], columns[index] if columns else {})
        try:
            trials += [(index, row, response) for response in _keys_as_responses(function, row)]
        except UnusableKey:
            failing.add(index)
    with warnings.catch_warnings(action="ignore"):  # `key_problem` reports what they would say
        scores = _grade(function, [response for _, _, response in trials], [row for _, row, _ in trials])
    failing.update(index for (index, _, _), score in zip(trials, scores, strict=True) if score != 1)
    return sorted(failing)


def _keys_as_responses(function: Callable[..., Any], row: rules.Row) -> list[str]:
    texts = references_of(row.answer)
    if options := _options_read_by(function, row.choices):
        keys = option_keys(row.answer, options, row.columns)
        texts = [key.text if key.index is None else _label(key.index, options) for key in keys]
    return [f"<answer>{text}</answer>" for text in texts]


def _label(index: int, options: list[str]) -> str:
    return f"({string.ascii_uppercase[index]})" if index < 26 else options[index]


def answer_in(completion: Any, kind: Kind, choices: Sequence[Any] | None) -> str | None:
    """What a response commits to, as the reward of that kind reads it."""
    response = response_of(completion)
    if kind == "choice":
        options = options_of(choices)
        picked = option_in(conclusion(response), options)
        return None if picked is None else _label(picked, options).strip("()")
    if kind == "text":
        return normal(concluded_answer(response)) or None
    return final_value(conclusion(response)) or None


def majority(answers: Sequence[str | None], right: Sequence[bool], kind: Kind) -> float:
    """Whether the most frequent answer is right; of several, the share that are. No answer is no vote."""
    votes = Counter((answer, correct) for answer, correct in zip(answers, right, strict=True) if answer is not None)
    verdicts = {correct for _, correct in votes}
    if len(verdicts) < 2:  # the winner does not matter
        return float(verdicts == {True})

    ranked = [vote for vote, _ in votes.most_common()]
    # Equal answers got the same verdict, so only those with the same verdict need comparing.
    pairs = [(first, second) for (first, a), (second, b) in combinations(ranked, 2) if a == b]
    equal: Mapping[tuple[str, str], bool | None] = {}
    if kind == "math":
        equal = maths.equal(pairs)
    elif kind == "text":
        equal = {(first, second): comparable(first) == comparable(second) for first, second in pairs}

    # Equal answers vote together, under the most frequent spelling.
    camps: dict[str, list[bool]] = {}
    for answer, correct in ranked:
        spelling = next((known for known in camps if known == answer or equal.get((known, answer))), answer)
        camps.setdefault(spelling, []).extend([correct] * votes[answer, correct])
    most = max(map(len, camps.values()))
    return fmean(fmean(camp) for camp in camps.values() if len(camp) == most)
