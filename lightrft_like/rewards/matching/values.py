"""Finding the value that a response commits to, in a marked answer or in prose."""

import re
from dataclasses import dataclass

from lightrft_like.answers import marked_answer
from lightrft_like.rewards.matching import units
from lightrft_like.rewards.matching.quantities import (
    MAX_LENGTH,
    MODIFIER,
    UNIT,
    is_word_at,
    quantity_of,
    same_number,
    tidied,
)
from lightrft_like.rewards.matching.text import CJK

_MATRIX = re.compile(r"\\begin\{[a-z]*+\}[^$]*?\\end\{[a-z]*+\}")
_COMMAND = r"\\(?:begin|end|operatorname)\{[^{}]*+\}|_\{[^{}]*+\}|\\[A-Za-z]++|\\."  # its letters are no words
# These end a formula, although they are made of characters that formulas have.
_PROSE = (
    r"(?i:step|case) \d++:",
    r"\((?:since|because|as) [^()]*+\)",
    r"[A-Za-z]++'[a-z]++",  # it's
    r"(?<![^ \n])[aAI](?= [A-Za-z\d])",  # a 20% discount
    r"[A-Za-z]{3,}+ ?\^\{?[23]\}?",  # units^2
    r"[.:;!?](?![^ \n])",  # the end of a clause
    r"(?<=\d) (?=\([A-Za-z\d])",  # the space in "12 (3 times 4)"
    r"(?<![^\n])(?:[-*]|\d++[.)])(?= [A-Za-z\d])",  # a list item's bullet or number
)
_TOKEN = re.compile(
    rf"(?P<command>{_COMMAND})|{'|'.join(_PROSE)}|(?P<letters>[A-Za-z]++)"
    r"|(?P<symbol>[\d{}()\[\]+*/^_=<>,.:;%°|!&~ ≈≤≥≠\u0391-\u03c9-])|.",
    re.DOTALL,
)
_HAS_VALUE = re.compile(
    r"\d|\\(?:pi|infty|frac|sqrt|sin|cos|tan|cot|sec|csc|log|ln|emptyset)|[a-z] ?[+^=] ?[a-z]|[a-z] - [a-z]"
)
_WORD = re.compile(rf"{_COMMAND}|([A-Za-z]++|[{CJK}])")
_STATED_BEFORE = re.compile(
    r"(?:\banswer(?: is| would be| should be|:| =)|答案[是为:]?)[\s:=]*(?:(?:approximately|about|exactly) )?\Z", re.I
)
_STATED_AFTER = re.compile(r"(?: ?[^\W\d]++){0,2} ?(?:[.,;:!\n(]|\Z)|(?: \w++){0,2} (?:because|since|as)\b")
_SECOND_THOUGHT = re.compile(r"\b(?:wait|actually|correction|mistake|no,)|等等|不对", re.IGNORECASE)
_REJECTED_BEFORE = re.compile(
    r"(?:(?:\bnot|\bcannot|n't)(?: be| equal(?: to)?)?|不是|不等于"
    r"|\b(?:(?:rather|less|fewer|more|greater) than|instead of|neither|nor)) ?\Z",
    re.IGNORECASE,
)
_REJECTED_AFTER = re.compile(r" (?:is|would be) (?:wrong|incorrect|not (?:correct|right|the answer))")
_JOINED = re.compile(
    r"(?: ?[A-Za-z]++)?[ ,.(]*(?:or|maybe|perhaps|possibly|或者?)(?: maybe| perhaps| possibly)? ?"
    r"|,? ?(?:and|和) ?",
    re.IGNORECASE,
)


@dataclass
class _Value:
    text: str
    start: int
    end: int


def final_value(conclusion: str) -> str:
    """The marked value; else the one that is stated as the answer; else the last. Empty if there is none."""
    marked = marked_answer(conclusion)
    if marked is not None:
        return marked_value(marked)
    text = tidied(conclusion[-MAX_LENGTH:])
    values = _values(text)
    return _stated(text, values) or (values[-1].text if values else "")


def marked_value(marked: str) -> str:
    """The value in a marked answer or a key. A sentence without exactly one value is returned whole."""
    if len(marked) > MAX_LENGTH:
        return marked
    text = tidied(marked).replace("\n", " ")
    if not has_words(quantity_of(text).expression):
        return text
    values = _values(text)
    return _stated(text, values) or (values[0].text if len({value.text for value in values}) == 1 else text)


def stated_value(text: str) -> str | None:
    """The value that follows words such as "the answer is"."""
    text = tidied(text[-MAX_LENGTH:])
    return _stated(text, _values(text))


def has_words(text: str) -> bool:
    return any(word[1] and (not word[1].isascii() or is_word_at(text, *word.span())) for word in _WORD.finditer(text))


def _stated(text: str, values: list[_Value]) -> str | None:
    for value in reversed(values):
        if _STATED_BEFORE.search(text[max(0, value.start - 40) : value.start]):
            # "Answer: 48 clips were sold in May, so..." only begins a solution.
            holds = _STATED_AFTER.match(text, value.end) and not _SECOND_THOUGHT.search(text, value.end)
            return value.text if holds else None
    return None


def _values(text: str) -> list[_Value]:
    """The values in prose that it does not reject. Those in "3 or 4" are one value, a list."""
    values: list[_Value] = []
    for value in _formulas(text):
        if values and _JOINED.fullmatch(text, values[-1].end, value.start):
            if not same_number(values[-1].text, value.text):
                values[-1].text += f", {value.text}"
            values[-1].end = value.end
        else:
            values.append(value)
    return [
        value
        for value in values
        if not _REJECTED_BEFORE.search(text[max(0, value.start - 20) : value.start])
        and not _REJECTED_AFTER.match(text, value.end)
    ]


def _formulas(text: str) -> list[_Value]:
    """The stretches between words and punctuation that hold mathematics, each with its unit."""
    text = _MATRIX.sub(lambda match: match[0].replace("\n", " "), text) + "\n"
    formulas, start = [], 0
    for token in _TOKEN.finditer(text):
        if token.start() < start or token["command"] or token["symbol"]:
            continue
        if token["letters"] and not is_word_at(text, *token.span()):
            continue
        first, last = _trimmed(text, start, token.start())
        start = token.end()
        if _HAS_VALUE.search(text, first, last):
            last = _with_unit(text, last)
            formulas.append(_Value(text[first:last], first, last))
            start = max(start, last)
    return formulas


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Without the operators and brackets that belong to the sentence around it."""
    excess = sum(text.count(own, start, end) for own in "([{") - sum(text.count(own, start, end) for own in ")]}")
    while start < end:
        if text[start] in " ,:;=≈*/|^" or text.startswith(("- ", "+ "), start):
            start += 1
        elif text[end - 1] in " ,.:;=≈+-*/<":
            end -= 1
        elif text[end - 1] in "([{" or (excess < 0 and text[end - 1] in ")]}"):
            excess += -1 if text[end - 1] in "([{" else 1
            end -= 1
        elif text[start] in ")]}" or (excess > 0 and text[start] in "([{"):
            excess += 1 if text[start] in ")]}" else -1
            start += 1
        else:
            break
    return start, end


def _with_unit(text: str, end: int) -> int:
    """Where a value ends, with the known unit or the word such as "squared" that follows it."""
    if (modifier := MODIFIER.match(text, end)) and not _REJECTED_AFTER.match(text, end):
        return modifier.end()
    words = UNIT.match(text, end, end + 60)
    if not words or text.startswith(" in ", end):  # in prose that is seldom inches
        return end
    for stop in range(words.end(), end, -1):
        unit = text[end:stop]
        whole_words = not re.match(r"[A-Za-z\d^}]", text[stop]) and not unit.endswith((" ", ".", "/", " per", " in"))
        if whole_words and UNIT.fullmatch(unit) and units.measure(unit):
            return stop
    return end
