"""Removing the differences of notation that do not change an answer."""

import re
import unicodedata
from decimal import Decimal

CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # for use in a character class
TEXT_COMMAND = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf|tt)|mbox) ?\{((?:[^{}]|\{[^{}]*+\})*+)\}"
)

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]++")
_SUBSCRIPT_OF_NUMBER = re.compile("(?<=[0-9])[₀-₉]++")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_PUNCTUATION = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{FRACTION SLASH}": "/",
        "\N{IDEOGRAPHIC FULL STOP}": ". ",
        "\N{IDEOGRAPHIC COMMA}": ", ",
        "\N{LEFT BLACK LENTICULAR BRACKET}": "[",
        "\N{RIGHT BLACK LENTICULAR BRACKET}": "]",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{LEFT DOUBLE QUOTATION MARK}": '"',
        "\N{RIGHT DOUBLE QUOTATION MARK}": '"',
    }
)
_STACKED_ACCENTS = re.compile(r"([^\w\s\x00-\x7f]{30})(?=[^\w\s\x00-\x7f])")
_BOLD = re.compile(r"(?<![0-9a-z)])\*\*|\*\*(?![0-9(])")  # but 2**3 is a power
_LATEX_SPACE = re.compile(r"(?<!\\)\\[ ,;:]|\\q?quad")
_SPACE_BESIDE_CJK = re.compile(rf"(?<=[{CJK}]) | (?=[{CJK}])")
_WRAPPERS = (("$", "$"), ("\\(", "\\)"), ("\\[", "\\]"), ("*", "*"), ("`", "`"), ('"', '"'), ("「", "」"), ("《", "》"))
_DECIMAL = re.compile(r"-?(?:0|[1-9]\d{0,30})(?:\.\d{1,30})?(?:[eE][+-]?\d{1,3})?", re.ASCII)
_TRUTH_VALUES = {"yes": "true", "no": "false", "是": "true", "否": "false"}


def standard_characters(text: str) -> str:
    """ASCII in place of full-width and typographic forms, without bold marks or repeated spaces."""
    if not text.isascii():
        # NFKC alone would turn x² into x2, 52₈ into 528, and 2½ into 21/2.
        text = _SUPERSCRIPTS.sub(lambda match: f"^{{{match[0]}}}", text)
        text = _SUBSCRIPT_OF_NUMBER.sub(lambda match: f"_{{{match[0]}}}", text)
        text = _VULGAR_FRACTION.sub(lambda match: f" {match[0]}", text)
        # NFKC takes quadratic time in a run of combining marks. Unicode's remedy is to break such runs.
        text = _STACKED_ACCENTS.sub("\\1\N{COMBINING GRAPHEME JOINER}", text)
        text = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)
    text = _LATEX_SPACE.sub(" ", _BOLD.sub("", text))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return "\n".join(line for line in lines if line)


def plain(text: str) -> str:
    """As `standard_characters`, and without LaTeX's commands for text."""
    for _ in range(2):  # they may be nested, as in \textbf{\text{B}}
        text = TEXT_COMMAND.sub(r"\1", text)
    return standard_characters(text)


def bare(text: str) -> str:
    """As `plain`, on one line, and without a full stop or the marks that enclose the whole text."""
    inner = plain(text).replace("\n", " ")
    for opening, closing in _WRAPPERS * 2:
        inner = inner.rstrip(". ")
        if inner.startswith(opening) and inner.endswith(closing):
            inner = inner[len(opening) : -len(closing)].strip()
    return standard_number(inner) or text.strip()  # an answer may consist of punctuation


def normal(text: str) -> str:
    """As `bare`, in lower case, and without the spaces that Chinese and Japanese do not need."""
    return _SPACE_BESIDE_CJK.sub("", bare(text).casefold())


def comparable(text: str) -> str:
    """The form in which two texts are compared. It is `normal`, but yes equals true, and no equals false."""
    text = normal(text)
    return _TRUTH_VALUES.get(text, text)


def standard_number(text: str) -> str:
    """One spelling for 180, 180.0 and 1.8e2, since a file's format decides which of them a cell holds."""
    if not _DECIMAL.fullmatch(text):
        return text
    digits = f"{Decimal(text):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
