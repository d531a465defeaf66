"""The `math` reward. Numbers are compared here; only what needs algebra goes to the worker processes."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from lightrft_like.answers import conclusion, final_answer, marked_answer, responses_of
from lightrft_like.rewards import rules
from lightrft_like.rewards.matching import symbolic, units
from lightrft_like.rewards.matching.keys import references_of
from lightrft_like.rewards.matching.options import option_keys, options_of
from lightrft_like.rewards.matching.picks import option_in
from lightrft_like.rewards.matching.quantities import MAX_LENGTH, Quantity, quantity_of, same_quantity
from lightrft_like.rewards.matching.symbolic import Pair
from lightrft_like.rewards.matching.text import bare, comparable
from lightrft_like.rewards.matching.values import final_value, has_words, marked_value

# Dates, ranges, versions and times of day. As arithmetic, 2024-01-05 would equal 2024-05-01.
_NOT_ARITHMETIC = re.compile(r"\d++(?:-\d++)++|\d++(?:[./]\d++){2,}|\d\d?(?::[0-5]\d)++")
_E_NOTATION = re.compile(r"(?<=\d)[eE]\+?(-?\d++)")
_NUMBERS_APART = re.compile(r"-?[\d.]++(?: [\d.]++)++")
_ATTACHED_UNIT = re.compile(r"(?<=\d)(?=[msghL](?:\^\{?[23]\}?)?$)")
_OPTION_LABEL = re.compile(r"^\([A-E]\) ?")  # competition solutions end in "(B) 12"
_INEQUALITY = re.compile(r"[<>≤≥≠]|!=|\\(?:[lg]eq?|neq?|[lg]t)(?![a-z])")
_SEPARATOR = re.compile(r";|,(?!\d{3}\b)")
# A numeral and its base, if it has one: 52_8, (52)_{8} or 52_{\text{eight}}. math-verify would drop the base.
_NUMERAL = re.compile(
    r"(?P<digits>-?\(?(?=[A-F.]{0,20}+\d)[\dA-F.]++)"
    r"(?:\)? ?_ ?(?:\{[ (]*+(?P<braced>\d{1,2}|[a-z]{3,8})[ )]*+\}|(?P<bare>\d{1,2})(?!\d)))?"
)
_BASE_NAMES = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10}
_PLAIN_NUMBER = re.compile(r"-?[\d.,]++")


def math(
    completions: Sequence[Any],
    answer: Sequence[Any],
    log_metric: Callable[[str, float], None] | None = None,
    choices: Sequence[Any] | None = None,
    **columns: Any,
) -> list[float | None]:
    """1 if the final answer equals the key mathematically, else 0, as also when the check runs out of time."""
    rows = rules.rows_of(answer, choices, columns)
    responses = responses_of(completions, columns)
    checks = [_checks(conclusion(response), row) for response, row in zip(responses, rows, strict=True)]
    # All of a batch's pairs are compared together, so that they share the workers and the time limit.
    verdicts = equal({pair for check in checks if isinstance(check, list) for pair in check})
    scores: list[float | None] = []
    timeouts = 0
    for check in checks:
        if not isinstance(check, list):
            scores.append(check)
        elif any(verdicts[pair] for pair in check):
            scores.append(1.0)
        else:
            scores.append(0.0)
            timeouts += any(verdicts[pair] is None for pair in check)
    if log_metric:
        log_metric("math_timeouts", timeouts)
    return scores


def _checks(text: str, row: rules.Row) -> list[Pair] | float | None:
    """The pairs of which one must be equal; or the score, if it is already known."""
    references = references_of(row.answer)
    if not references:
        return None
    if options := options_of(row.choices):  # sets such as MATH-Vision mix open and lettered questions
        score = rules.choice_score(text, row)
        if score or option_in(text, options) is not None or not marked_answer(text):
            return score
        # The response marks a value, which may be the right option in another form.
        keys = option_keys(row.answer, options, row.columns)
        references = [key.text if key.index is None else options[key.index] for key in keys]
    elif all(map(is_letter, references)):
        return rules.choice_score(text, row)
    if final_answer(text) in (*references, str(row.answer)):
        return 1.0
    value = final_value(text) or final_answer(text)
    return [(marked_value(reference), value) for reference in references]


def is_letter(reference: str) -> bool:
    return re.fullmatch(r"\(?[A-J]\)?", bare(reference)) is not None


def equal(pairs: Collection[Pair]) -> dict[Pair, bool | None]:
    """Whether each key's value equals its answer's. None where the time ran out."""
    compared = {pair: _compare(*pair) for pair in pairs}
    verdicts = symbolic.equivalent({result for result in compared.values() if isinstance(result, tuple)})
    return {pair: verdicts[result] if isinstance(result, tuple) else result for pair, result in compared.items()}


def _compare(key_text: str, answer_text: str) -> bool | Pair:
    """The verdict, or the two formulas on which it depends."""
    if not answer_text.strip():
        return False
    if max(len(key_text), len(answer_text)) > MAX_LENGTH:
        return comparable(key_text) == comparable(answer_text)
    key_bases, answer_bases = _bases(key_text), _bases(answer_text)
    if key_bases and answer_bases and key_bases != answer_bases:  # like a unit, a base may be left to the question
        return False
    key_text, answer_text = _without_base(key_text), _without_base(answer_text)
    key = quantity_of(key_text)
    answer = _in_the_form_of(key, answer_text)
    if key.number is not None and answer.number is not None:
        return same_quantity(key, answer)
    if has_words(key.expression) or has_words(answer.expression):
        return comparable(key_text).replace(" ", "") == comparable(answer_text).replace(" ", "")
    if not answer.expression or units.conversion(answer.unit, key.unit) != 1:
        return False
    key_formula, answer_formula = _formula(key), _formula(answer)
    if key_formula.replace(" ", "") == answer_formula.replace(" ", ""):
        return True
    if _NOT_ARITHMETIC.fullmatch(key.expression):
        return False
    return key_formula, answer_formula


def _bases(text: str) -> set[int]:
    """The bases in which its numerals are written. Of a calculation, only the result counts."""
    result = text.rpartition("=")[2]
    return {base for numeral in _NUMERAL.finditer(result) if (base := _base_of(numeral))}


def _without_base(text: str) -> str:
    """The digits alone, if the text is one numeral with a base."""
    numeral = _NUMERAL.fullmatch(text.rstrip(". "))
    return numeral["digits"].replace("(", "") if numeral and _base_of(numeral) else text


def _base_of(numeral: re.Match[str]) -> int | None:
    """None if the subscript is no base, as in 2A_1, whose letter is a variable."""
    name = numeral["braced"] or numeral["bare"]
    if name is None:
        return None
    base = int(name) if name.isdigit() else _BASE_NAMES.get(name)
    has_letters = any(map(str.isalpha, numeral["digits"]))
    return None if base is None or (has_letters and base <= 10) else base


def _in_the_form_of(key: Quantity, text: str) -> Quantity:
    """Of a calculation such as "x = 100/3 ≈ 33", the step that is to be compared with the key."""
    steps = [step.strip() for step in text.split("≈")]
    exact = next((step for step in steps if re.search(r"[\d\\]", step)), steps[-1])
    text = steps[-1] if _PLAIN_NUMBER.fullmatch(key.expression) else exact
    if key.number is None:
        return quantity_of(text)
    if not _INEQUALITY.search(text) and not _SEPARATOR.search(text.partition("=")[2]):
        text = text.rpartition("=")[2].strip()
    # Beside a key that is a number, the m in 5m is no variable.
    return quantity_of(_ATTACHED_UNIT.sub(" ", _OPTION_LABEL.sub("", text)))


def _formula(quantity: Quantity) -> str:
    """In the LaTeX that math-verify reads."""
    text = _E_NOTATION.sub(r" \\times 10^{\1}", quantity.expression.replace("~", " "))
    if _NUMBERS_APART.fullmatch(text):
        text = text.replace(" ", ", ")  # it would add up "1 2 3"
    if quantity.percent:
        text += "%"
    return text.replace("%", "\\%").replace("°", "^\\circ")
