"""Finding the final answer in a completion or a reference. Everything here takes time linear in the text."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ANSWER_TAG = re.compile(r"(?P<opening><answer>|<\|begin_of_box\|>)|</answer>|<\|end_of_box\|>", re.IGNORECASE)
_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*+\{)|\\[{}]|[{}]")
_MATH_DELIMITER = re.compile(r"\$|\\[()\[\]]|\\q?quad|\\text\b|[{}*]")
_CONNECTIVE = re.compile(r"[ ,/]*+|[\s,]*+(?:(?P<either>or(?: maybe| perhaps)?|或者?)|and|和)\s*+", re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#)(.*)")

_WINNER = re.compile(r"(?:(?:response|answer|image|video|audio|candidate) ?)?([12ab])(?: is (?:the )?better)?")
_TIE = re.compile(r"(?:a )?tie|same|equal|both(?: are)? equal(?:ly good)?")


class _Mark(NamedTuple):
    """A box, or a pair of answer tags, as positions in the text."""

    start: int
    content_start: int
    content_end: int
    end: int


def text_of(value: Any) -> str:
    """A string, or the text of the last of a list of messages."""
    if isinstance(value, list):
        last_message = value[-1] if value else {}
        value = last_message.get("content") or ""
    if isinstance(value, list):  # typed parts
        return "".join(part.get("text") or "" for part in value)
    return str(value)


def response_of(completion: Any, prompt: Any = "") -> str:
    """The model's last turn, with its reasoning after a <think> tag even if the prompt held that tag."""
    if isinstance(prompt, list) and prompt and prompt[-1].get("role") != "assistant":
        prompt = ""  # a user who mentions the tag does not open the block
    opened_by_prompt = text_of(prompt).rstrip().endswith("<think>")
    if isinstance(completion, list):
        # An episode may end with a tool's output, which is not the model's answer.
        turns = [message for message in completion if message.get("role", "assistant") == "assistant"]
        if not turns:
            return ""
        text = text_of(turns)
        for field in _REASONING_FIELDS:
            if turns[-1].get(field) and "</think>" not in text:
                return f"<think>{turns[-1][field]}</think>{text}"
        # The prompt opened only the first turn. A later one shows by its closing tag that it began the same way.
        opened_by_prompt = opened_by_prompt and (len(turns) == 1 or "</think>" in text)
    else:
        text = "" if completion is None else str(completion)
    if opened_by_prompt and not text.lstrip().startswith("<think>"):
        return f"<think>{text}"
    return text


def responses_of(completions: Sequence[Any], columns: dict[str, Any]) -> list[str]:
    """`columns` are the other keyword arguments of a reward function."""
    prompts = columns.get("rendered_prompts") or columns.get("prompts") or [""] * len(completions)
    return [response_of(completion, prompt) for completion, prompt in zip(completions, prompts, strict=True)]


def conclusion(response: str) -> str:
    """What follows the reasoning. It is empty if the reasoning was cut off: a guess in there is no answer."""
    rest = response.rpartition("</think>")[2]
    return "" if "<think>" in rest else rest


def marked_answer(text: str) -> str | None:
    """The last answer in answer tags, else in a box, else after #### on the last line.

    It is empty if the only mark was cut off, and None if there is no mark.
    """
    if tags := _tags(text):
        tagged = _last_marked(text, tags)
        boxes = _boxes(tagged)
        return _last_marked(tagged, boxes) if boxes else tagged
    if boxes := _boxes(text):
        return _last_marked(text, boxes)
    # Only on the last line, because Markdown headings look the same.
    if hashes := _HASHES.search(text.rstrip().rpartition("\n")[2]):
        return hashes[1].strip()
    return "" if "\\boxed{" in text or "<answer>" in text else None


def final_answer(text: str) -> str:
    """The marked answer, or else the whole text."""
    marked = marked_answer(text)
    return text.strip() if marked is None else marked


def concluded_answer(response: str) -> str:
    """The final answer in what follows the reasoning."""
    return final_answer(conclusion(response))


def read_verdict(text: str) -> float | None:
    """1 if the first candidate wins, 0 if the second does, 0.5 for a tie; None unless it says just one of these."""
    answer = " ".join(concluded_answer(text).casefold().split()).strip("*.[]() ")
    if side := _WINNER.fullmatch(answer):
        return float(side[1] in "1a")
    return 0.5 if _TIE.fullmatch(answer) else None


def _tags(text: str) -> list[_Mark]:
    marks = []
    opening = None
    for tag in _ANSWER_TAG.finditer(text):
        if tag["opening"]:
            opening = tag
        elif opening:
            marks.append(_Mark(*opening.span(), *tag.span()))
            opening = None
    return marks


def _boxes(text: str) -> list[_Mark]:
    """The closed boxes that hold no other box."""
    marks: list[_Mark] = []
    opened: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened:
            opening = opened.pop()
            holds_a_box = marks and marks[-1].start > opening.start()
            if opening["box"] and not holds_a_box:
                marks.append(_Mark(*opening.span(), *token.span()))
    return marks


def _last_marked(text: str, marks: list[_Mark]) -> str:
    """The last mark's content. Marks that stand side by side are one answer: a list, or a hedge."""
    contents: list[str] = []
    separator = ", "
    following: _Mark | None = None
    for mark in reversed(marks):
        content = text[mark.content_start : mark.content_end].strip()
        if not content:  # an empty mark only quotes the instruction
            continue
        if following:
            connective = _CONNECTIVE.fullmatch(_MATH_DELIMITER.sub("", text[mark.end : following.start]))
            if not connective:
                break
            if connective["either"]:
                separator = " or "
        contents.append(content)
        following = mark
    return separator.join(dict.fromkeys(reversed(contents)))
