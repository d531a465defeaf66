"""Finding the final answer in a completion or a reference."""

import re
from decimal import Decimal
from typing import Any

_ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[{}]|[{}]")
_HASHES = re.compile(r"(?<!#)####[ \t]*([^#\s][^\n]*)\s*\Z")
_EXPONENT = re.compile(r"-?\d(\.\d+)?[Ee][+-]\d\d", re.ASCII)  # as spreadsheets and Python write a number

_WINNER = re.compile(r"(?:(?:response|answer|image|video|audio|candidate) ?)?([12ab])(?: is (?:the )?better)?")
_TIE = re.compile(r"(?:a )?tie|same|equal|both(?: are)? equal(?:ly good)?")


def text_of(value: Any) -> str:
    """A completion or prompt as text, whether it came as a string or as messages."""
    if isinstance(value, list):
        value = value[-1].get("content") or "" if value else ""
    if isinstance(value, list):
        return "".join(part.get("text") or "" for part in value)
    return str(value)


def conclusion(text: str) -> str:
    """What follows the reasoning. The opening tag may have been part of the prompt."""
    reasoning, _, rest = text.rpartition("</think>")
    return rest if rest.strip() else reasoning


def marked_answer(text: str) -> str | None:
    """The last answer that is marked as one: in answer tags, in a box, or after a closing ####."""
    if tagged := _ANSWER_TAGS.findall(text):
        return _last_box(tagged[-1]) or tagged[-1].strip()
    if (boxed := _last_box(text)) is not None:
        return boxed
    # Only on the last line, because Markdown headings look the same.
    return hashes[1].strip() if (hashes := _HASHES.search(text)) else None


def final_answer(text: str) -> str:
    marked = marked_answer(text)
    return text.strip() if marked is None else marked


def concluded_answer(text: str) -> str:
    """Nothing, if the reasoning was cut off: an answer that it quotes is no verdict."""
    return "" if text.count("<think>") > text.count("</think>") else final_answer(conclusion(text))


def read_verdict(text: str) -> float | None:
    """1 if the first candidate wins, 0 if the second does, 0.5 for a tie; None unless it says just one of these."""
    answer = " ".join(concluded_answer(text).casefold().split()).strip("*.[]() ")
    if side := _WINNER.fullmatch(answer):
        return float(side[1] in "1a")
    return 0.5 if _TIE.fullmatch(answer) else None


def references_of(answer: Any) -> list[str]:
    """The acceptable answers in a row's `answer`, which may be a worked solution, a number or a list."""
    if isinstance(answer, str) and re.match(r"""\s*\[\s*["']""", answer):  # a list, as a CSV cell holds it
        answer = [single or double for single, double in re.findall(r"""'([^']*)'|"([^"]*)\"""", answer)]
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    values = answer if isinstance(answer, list | tuple) else [answer]
    # A column of whole numbers becomes floats as soon as one cell is empty.
    texts = [
        f"{Decimal(str(value)).normalize():f}" if isinstance(value, float) or _EXPONENT.fullmatch(str(value)) else value
        for value in values
    ]
    return [final_answer(str(text)) for text in texts if text is not None and str(text).strip()]


def _last_box(text: str) -> str | None:
    opened: list[int | None] = []  # where each open box's content starts; None for an ordinary brace
    last = None
    for match in _BOX_OR_BRACE.finditer(text):
        if match[0] == "}":
            if opened and (start := opened.pop()) is not None:
                last = text[start : match.start()].strip()
        elif match[0] not in ("\\{", "\\}"):
            opened.append(None if match[0] == "{" else match.end())
    return last
