"""Built-in rewards that need only text. Each gives 1 or 0, or None where the row has no reference."""

import re
import string
from collections.abc import Sequence
from typing import Any

from lightrft_like.answers import conclusion, final_answer, read_verdict, references_of, text_of

_LATEX_TEXT = re.compile(r"\\text\w*\{([^{}]*)\}")
_LETTER_ALONE = re.compile(r"[(\[]?([A-Za-z])[)\].:]*")
_LETTER_NAMED = re.compile(
    r"(?i:answer|option|choice)(?i:\s+is|\s*:|\s)\s*:?[\s*]*\(?(?![AI] [a-z]{2})([A-Z])(?![\w'])"
)
_LETTER_LABEL = re.compile(r"\(([A-Z])\)|(?:^|\s)([A-Z])[).:]\s")


def think_format(
    completions: Sequence[Any],
    prompts: Sequence[Any] | None = None,
    rendered_prompts: Sequence[str] | None = None,
    **_: Any,
) -> list[float]:
    """One <think> block that opens the response and is not empty, then something after it."""
    scores = []
    for completion, prompt in zip(completions, rendered_prompts or prompts or [""] * len(completions), strict=True):
        text = text_of(completion).lstrip()
        if text_of(prompt).rstrip().endswith("<think>"):  # reasoning templates open the block themselves
            text = f"<think>{text}"
        thinking, _close, rest = text.removeprefix("<think>").partition("</think>")
        single = text.count("<think>") == text.count("</think>") == 1
        scores.append(float(single and text.startswith("<think>") and bool(thinking.strip()) and bool(rest.strip())))
    return scores


def exact_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """The marked answer, or else the whole response, equals the reference but for case, spacing and a full stop."""
    scores: list[float | None] = []
    for completion, reference in zip(completions, answer, strict=True):
        accepted = {normal(text) for text in references_of(reference)}
        scores.append(float(normal(final_answer(conclusion(text_of(completion)))) in accepted) if accepted else None)
    return scores


def choice(
    completions: Sequence[Any], answer: Sequence[Any], choices: Sequence[Any] | None = None, **_: Any
) -> list[float | None]:
    """The response picks the right option, by letter or by text. The reference is a letter, a text or an index."""
    scores: list[float | None] = []
    for completion, reference, options in zip(completions, answer, choices or [None] * len(answer), strict=True):
        options = [normal(str(option)) for option in options or []]
        right = right_option(reference, options)
        picked = picked_option(final_answer(conclusion(text_of(completion))), options)
        texts = [options[own] if options and isinstance(own, int) else own for own in (picked, right)]
        scores.append(None if right is None else float(texts[0] == texts[1]))  # an option may be listed twice
    return scores


def verdict(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """A judge's verdict equals the reference, which is 1, 2 or a tie in any of the same spellings."""
    pairs = zip(map(text_of, completions), map(read_verdict, map(str, answer)), strict=True)
    return [None if right is None else float(read_verdict(text) == right) for text, right in pairs]


def normal(text: str) -> str:
    return " ".join(_LATEX_TEXT.sub(r"\1", text).casefold().split()).rstrip(".")


def right_option(reference: Any, options: list[str]) -> int | str | None:
    if not (texts := references_of(reference)):
        return None
    if isinstance(reference, int | float) and reference in range(len(options) or 26):
        return int(reference)
    for text in (normal(str(reference)), normal(texts[0])):  # before letters: the options may be musical notes
        if text in options:
            return options.index(text)
    if (number := texts[0].removesuffix(".0")).isdecimal() and int(number) < len(options):
        return int(number)  # an index, read from CSV
    return picked_option(texts[0], options)


def picked_option(text: str, options: list[str]) -> int | str:
    """An option's index; or the text itself, where it names none or several."""
    text = _LATEX_TEXT.sub(r"\1", text).strip("*$ \n")
    letters = string.ascii_uppercase[: len(options) or None]
    if (alone := _LETTER_ALONE.fullmatch(text)) and alone[1].upper() in letters:
        return letters.index(alone[1].upper())
    if normal(text) in options:
        return options.index(normal(text))
    # A response that lists several options has not picked one, unless it goes on to name its answer.
    found = _LETTER_NAMED.findall(text)[-1:] or ["".join(groups) for groups in _LETTER_LABEL.findall(text)]
    picked = {letters.index(letter) for letter in found if letter in letters}
    picked = picked or {i for i, option in enumerate(options) if len(option) > 1 and _mentions(normal(text), option)}
    return picked.pop() if len(picked) == 1 else normal(text)


def _mentions(text: str, option: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(option)}(?!\w)", text) is not None
