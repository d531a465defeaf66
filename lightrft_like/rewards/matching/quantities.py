"""Values as an expression and a unit, and the comparisons that need no algebra."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from lightrft_like.rewards.matching import units
from lightrft_like.rewards.matching.text import CJK, TEXT_COMMAND, standard_characters

MAX_LENGTH = 2000  # a longer answer is compared only as text, which bounds the time of all that follows
ABSOLUTE_TOLERANCE = Fraction("5e-7")  # six decimal places
RELATIVE_TOLERANCE = Fraction("5e-5")  # about five significant digits

_MAGNITUDES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8, "万亿": 12}
_DIGITS = r"(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d*+)?|\.\d++"
_SCALED = re.compile(rf"(?<![\d.,/])({_DIGITS}) ?(万亿|{'|'.join(_MAGNITUDES)})s?(?![a-z\d])", re.IGNORECASE)
_UPRIGHT = r"\\(?:text|mathrm|mbox)\{[^{}]*+\}(?:\^\{?\d\}?)?"
_FRACTION_OF_UNITS = re.compile(rf"\\frac\{{({_UPRIGHT})\}}\{{({_UPRIGHT})\}}")
_UPRIGHT_LETTER = re.compile(
    r"(?:(?<=[\d})])|(?<=\\pi)) ?(\\(?:text|mathrm|mbox)\{) ?(?=(?![deixy])[A-Za-z](?![A-Za-z.]))"
)
# An amount that ends a sentence. One within a sum or a list just loses its sign, so that the formula stays whole.
_MONEY = (
    rf"(?P<sign>(?P<escaped>\\)?\$|€|£)(?: |\\!)?(?P<amount>(?>{_DIGITS})(?: (?:{'|'.join(_MAGNITUDES)}))?)"
    r"(?=(?(escaped)(?:\$|\\\))?)[.!]?(?:\n|\Z)|[.!] |(?<=\.) [A-Z])"
)
_CURRENCY_CODES = {"$": "USD", "€": "EUR", "£": "GBP"}
# 0.1\overline{6}, 0.\bar3 or 0.\dot{1}4285\dot{7}
_REPEATING_DECIMAL = (
    r"(?<![\d.,])(?P<whole>\d{0,30})\.(?P<fixed>\d{0,30}) ?(?P<period>\\(?:overline|bar) ?(?:\{\d{1,60}\}|\d)"
    r"|\\dot ?(?:\{\d\}|\d)(?:\d{0,60}\\dot ?(?:\{\d\}|\d))?)"
)


def _with_currency_code(match: re.Match[str]) -> str:
    """A bare full stop after the digits ends the sentence, so it goes after the code."""
    amount = match["amount"].removesuffix(".")
    return f"{amount} {_CURRENCY_CODES[match['sign'][-1]]}{match['amount'].removeprefix(amount)}"


def _as_fraction(match: re.Match[str]) -> str:
    period = re.sub(r"\D", "", match["period"])
    repeating_part = Fraction(int(period), 10 ** len(period) - 1)
    value = (int(match["whole"] + match["fixed"] or "0") + repeating_part) / 10 ** len(match["fixed"])
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


# Applied in this order, each to the result of the last.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\{,\}|,\\! ?", ","),
        (_MONEY, _with_currency_code),
        (r"(?<=\d) ?¢", " cents"),
        (_REPEATING_DECIMAL, _as_fraction),
        (r"\\[!$]|[$¥€£]|(?<!\\)\\[()\[\]]|\\(?:left|right|displaystyle|boxed|rm)(?![a-zA-Z])", ""),
        (r"\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}|&(?==)", " "),
        (r"\\(?:text)?color\{[a-z]*+\}", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r" ?(?:\\%|%|(?i:per ?cent)\b)", "%"),
        (r" ?(?:\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\degree|°|(?<![a-zA-Z])deg(?:rees?)?\b)", "°"),
        (r"° ?(C|F)(?:elsius|ahrenheit)?\b", r" °\1"),
        (r"\\mu (?=[a-zA-Z]\b)", "μ"),
        (r"(?<=\d) ?\\Omega\b", " Ω"),
        (r"(?<=\d)(?: x |x(?=10\^))(?=\d)|\N{MULTIPLICATION SIGN}", r" \\times "),
        (r"[·⋅]", r" \\cdot "),
        (r"÷", "/"),
        (r"\*\*", "^"),
        (r"√ ?(\d+(?:\.\d+)?|[a-z]|\([^()]*+\))", r"\\sqrt{\1}"),
        (r"π|(?<![a-zA-Z\\])pi\b", r"\\pi "),
        (r"∞", r"\\infty "),
        (r"±", r"\\pm "),
        (r"\\approx", "≈"),
        (r"\^(-?\d\d++|-\d)", r"^{\1}"),
        (r"(?<=\d)(?:st|nd|rd|th)\b|(?<=\d)\^\{ ?(?:st|nd|rd|th)\}", ""),
        (r"  +", " "),
        (r"(?<![\w.^])(?<!\d )\d{1,3}(?: \d{3})++(?!\d)", lambda match: match[0].replace(" ", "")),
    )
]

_EXPONENT = r"(?:[eE]|(?:\\times|\\cdot|\*)10\^)[{(]?(?P<exponent>[+-]?\d{1,3})[})]?"
_DECIMAL = re.compile(rf"(?P<digits>{_DIGITS})(?:{_EXPONENT})?|10\^\{{?(?P<power>-?\d{{1,3}})\}}?")
_FRACTION = re.compile(
    r"(?P<whole>\d++)?\\frac(?:\{(-?\d++)\}|(\d))(?:\{(-?\d++)\}|(\d))|(?:(?P<mixed>\d++) )?(\d++)/(\d++)"
)
_MEANINGLESS_SPACE = re.compile(r"(?<![\d,]) | (?!\d)")  # between digits, and after a comma, a space has a meaning

_UNIT_WORD = rf"(?:°[CF]|[A-Za-zμΩ]++(?:\.[a-z])?+\.?|[{CJK}]++)(?: ?\^\{{?-?[1-4]\}}?)?+"
UNIT = re.compile(rf"[ ~]?/?{_UNIT_WORD}(?:(?: ?/ ?| ?\\cdot ?|[ ~-]|(?<=[{CJK}])){_UNIT_WORD}){{0,4}}+")
_ENDS_IN_NUMBER = re.compile(r"(?:\d|10\^\{-?\d+\})\Z")
_VALUE_END = re.compile(r"(?<=[\d})\]%°])|(?<=\\pi)")
# After a number, these words change its value or leave it open.
MODIFIER = re.compile(
    rf" ?(?:(?:{'|'.join(_MAGNITUDES)}|squared|cubed|factorial|half|halves|third|fourth|fifth|tenth|hundredth)s?\b"
    r"|and a half|or (?:more|less|fewer|so)\b|is (?:not|wrong|incorrect)|[万亿半]|分之|[千百](?![米克瓦]))",
    re.IGNORECASE,
)
_NOT_IN_A_UNIT = re.compile(
    r"\b(?:or|not|no|nor|maybe|perhaps|wrong|incorrect|half|plus|minus|least|most)\b|[或不半]|以[上下]", re.I
)
_FUNCTION = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|log|ln|exp|inf|infinity|mod")
_SHORT_WORDS = frozenset(
    ["am", "an", "as", "at", "be", "by", "do", "go", "he", "if", "in", "is", "it", "me", "my", "no", "of", "on", "or",
     "pm", "so", "to", "up", "us", "we"]
)  # fmt: skip


@dataclass(frozen=True)
class Quantity:
    expression: str
    unit: str
    percent: bool
    number: Fraction | None  # if the expression is an integer, a decimal or a fraction


def tidied(text: str) -> str:
    """One notation for what LaTeX, Unicode and plain text write differently."""
    text = _FRACTION_OF_UNITS.sub(r"\1/\2", standard_characters(text.replace("~", " ")))
    # An upright letter after a value is a unit, not a variable. It is written as LaTeX's tie, 5~m.
    text = _UPRIGHT_LETTER.sub(r"~\1", text)
    for _ in range(2):  # they may be nested
        text = TEXT_COMMAND.sub(r" \1 ", text)
    text = standard_characters(text).replace("~ ", "~")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _SCALED.sub(_multiplied, text).strip()


def _multiplied(match: re.Match[str]) -> str:
    return f"{Decimal(match[1].replace(',', '')).scaleb(_MAGNITUDES[match[2].lower()]):f}"


def is_word(letters: str) -> bool:
    """Whether a run of letters is a word, and not a function's name or a product of variables such as xy or abc."""
    if len(letters) < 2 or _FUNCTION.fullmatch(letters):
        return False
    if len(letters) == 2:
        return letters.lower() in _SHORT_WORDS or units.measure(letters) is not None
    return letters.lower() not in "abcdefg pqrs uvwxyz"


def is_word_at(text: str, start: int, end: int) -> bool:
    """As `is_word`, but a few letters that touch a formula's symbols are variables, as in \\frac{mg}{k}."""
    touching = text.endswith(tuple("{})^+="), 0, start) or text.startswith(tuple("}^_/+=\\"), end)
    return is_word(text[start:end]) and not (touching and end - start <= 3)


@lru_cache(4096)
def quantity_of(value: str) -> Quantity:
    """Split text that is `tidied` into its expression and its unit."""
    expression, unit = _split_unit(value.rstrip(". "))
    percent = expression.endswith("%")
    expression = expression.rstrip("%° ")
    return Quantity(expression, unit, percent, _number(expression))


def _split_unit(value: str) -> tuple[str, str]:
    for boundary in _VALUE_END.finditer(value, max(0, len(value) - 60)):
        expression, rest = value[: boundary.start()], value[boundary.start() :]
        if UNIT.fullmatch(rest) and _is_unit(rest, bool(_ENDS_IN_NUMBER.search(expression[-12:]))):
            return expression, rest.strip(" ~")
    return value, ""


def _is_unit(rest: str, after_number: bool) -> bool:
    """Whether the letters that end a value are its unit, and not variables as in 2ab or \\frac{1}{2} m g h."""
    if MODIFIER.match(rest) or _NOT_IN_A_UNIT.search(rest):
        return False
    first, *others = re.findall(r"[^\W\d]+", rest.replace(".", ""))
    known = units.measure(rest) is not None
    # Upright type, a degree sign and other scripts are never variables.
    if rest.startswith("~") or "°" in rest or not first.isascii():
        return True
    if len(first) == 1:  # "5 m" and "5m/s" have units, but "5m" and "5 m g" may be products
        return known and after_number and ("/" in rest if others else rest.startswith(" "))
    if rest.startswith((" ", "/")):  # "5 apples", but not "5 at^2"
        return known or (is_word(first) and not (len(first) == 2 and "^" in rest))
    return (known and after_number) or (len(first) > 3 and is_word(first))  # "5cm" or "5apples"


def _number(expression: str) -> Fraction | None:
    """The exact value of an integer, a decimal, a power of ten, a fraction or a mixed number."""
    text = _MEANINGLESS_SPACE.sub("", expression)
    sign = -1 if text.startswith("-") else 1
    text = text[1:] if text.startswith(("-", "+")) else text
    if decimal := _DECIMAL.fullmatch(text):
        exponent = int(decimal["exponent"] or decimal["power"] or 0)
        return sign * Fraction(Decimal((decimal["digits"] or "1").replace(",", ""))) * Fraction(10) ** exponent
    if fraction := _FRACTION.fullmatch(text):
        *whole, numerator, denominator = (int(part) for part in fraction.groups() if part)
        if denominator and (not whole or 0 < numerator < denominator):
            return sign * (sum(whole) + Fraction(numerator, denominator))
    return None


def same_quantity(key: Quantity, answer: Quantity) -> bool:
    """For two quantities that are both numbers."""
    assert key.number is not None and answer.number is not None
    factor = units.conversion(answer.unit, key.unit)
    if factor is None:
        return False
    values = [answer.number * factor]
    if key.percent != answer.percent:  # 12.5% may be given as 12.5 or as 0.125
        values.append(values[0] * 100 if key.percent else values[0] / 100)
    rounded = "." in key.expression or "." in answer.expression
    return any(value == key.number or (rounded and _close(key.number, value)) for value in values)


def _close(key: Fraction, value: Fraction) -> bool:
    if key.denominator == 1 or value.denominator == 1:
        return False  # a whole number is exact
    return abs(key - value) <= min(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * abs(key))


def same_number(first: str, second: str) -> bool:
    """Whether two texts are the same number, in units that agree."""
    if max(len(first), len(second)) > 100:
        return False
    one, other = quantity_of(tidied(first)), quantity_of(tidied(second))
    return one.number is not None and other.number is not None and same_quantity(one, other)
