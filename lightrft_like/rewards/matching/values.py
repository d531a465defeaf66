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
# "I don't think the answer is 4"
_DOUBTED_BEFORE = re.compile(
    r"(?:(?:\bnot|\bcannot|\bnever|n't)(?: really)? (?:think|believe|say|agree|know|sure|certain|true|the case|mean)"
    r"|(?<!no )(?<!out )(?<!out a )(?<!yond )\b(?:doubt|unlikely|no way))"
    r"(?: (?:that|if|whether|the|final|correct|right|answer|result|it|it's|is|equals|would|could|can|be))*:? ?\Z"
    r"|(?:不认为|不觉得|不确定)(?:答案|结果)?[是为]? ?\Z",
    re.IGNORECASE,
)
_BOUND = (
    r"(?:at (?:least|most)|up to|over|under|above|below|anything but"
    r"|(?:not? )?(?:less|fewer|more|greater|larger|bigger|smaller|higher|lower) than(?: or equal to)?"
    r"|至少|至多|最少|最多|不?(?:大于|小于|超过|低于|少于|多于)(?:等于)?)"
)
# "The answer is at least 4". But "She needs at least 4 buses" does answer a question for the least number.
_ANSWER = r"(?:\b(?:answer|result)(?: is| would be| should be| must be|:)|答案[是为:]?|\A)[\s:]*"
_BOUNDED_BEFORE = re.compile(rf"{_ANSWER}{_BOUND}[是为]? ?\Z", re.IGNORECASE)
_BOUNDED_AFTER = re.compile(r",? at (?:the )?(?:least|most)\b|以[上下]", re.IGNORECASE)
_CONTEXT = 80  # characters before a value in which those patterns are sought
# Between values that are given together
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
    if stated := _stated(text, values):
        return stated
    return values[0].text if len({value.text for value in values}) == 1 else text


def stated_value(text: str) -> str | None:
    """The value that follows words such as "the answer is"."""
    text = tidied(text[-MAX_LENGTH:])
    return _stated(text, _values(text))


def has_words(text: str) -> bool:
    """Whether it holds prose, as opposed to variables and LaTeX commands."""
    runs_of_letters = (match for match in _WORD.finditer(text) if match[1])
    return any(not run[1].isascii() or is_word_at(text, *run.span()) for run in runs_of_letters)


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
    kept: list[_Value] = []
    for value in values:
        if _is_denied(text, value):  # that takes back its earlier mentions too
            kept = [earlier for earlier in kept if not _ends_in(earlier.text, value.text)]
        elif not _is_rejected(text, value):
            kept.append(value)
    return kept


def _is_denied(text: str, value: _Value) -> bool:
    """Whether the text doubts that this is the answer, or gives it only as a bound on the answer."""
    window = max(0, value.start - _CONTEXT), value.start
    if _DOUBTED_BEFORE.search(text, *window) or _BOUNDED_BEFORE.search(text, *window):
        return True
    is_stated = value.start == 0 or _STATED_BEFORE.search(text, *window)
    return bool(is_stated and _BOUNDED_AFTER.match(text, value.end))


def _is_rejected(text: str, value: _Value) -> bool:
    """As the 15 in "14, not 15" or in "15 is wrong"."""
    before = text[max(0, value.start - 20) : value.start]
    return bool(_REJECTED_BEFORE.search(before) or _REJECTED_AFTER.match(text, value.end))


def _ends_in(formula: str, value: str) -> bool:
    """Whether it is that value, or a calculation with that result."""
    return formula.rpartition("=")[2].strip() == value


def _formulas(text: str) -> list[_Value]:
    """The stretches between words and punctuation that hold mathematics, each with its unit."""
    text = _MATRIX.sub(lambda match: match[0].replace("\n", " "), text) + "\n"
    formulas = []
    start = 0  # of the stretch that is being read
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
    opening = sum(text.count(bracket, start, end) for bracket in "([{")
    closing = sum(text.count(bracket, start, end) for bracket in ")]}")
    unclosed = opening - closing
    while start < end:
        if text[start] in " ,:;=≈*/|^" or text.startswith(("- ", "+ "), start):
            start += 1
        elif text[end - 1] in " ,.:;=≈+-*/<":
            end -= 1
        elif text[end - 1] in "([{" or (unclosed < 0 and text[end - 1] in ")]}"):
            unclosed += -1 if text[end - 1] in "([{" else 1
            end -= 1
        elif text[start] in ")]}" or (unclosed > 0 and text[start] in "([{"):
            unclosed += 1 if text[start] in ")]}" else -1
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
