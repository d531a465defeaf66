"""Refusing a row in which two columns could fill one role and disagree, since one of them would be lost."""

import re
from collections.abc import Collection
from typing import Any

from lightrft_like.data.layouts.cells import parsed
from lightrft_like.data.layouts.columns import Cells
from lightrft_like.data.layouts.function_calling import tools_of
from lightrft_like.data.layouts.messages import holds_messages, messages_of, text_of, transcript_of
from lightrft_like.data.media.markers import MARKER
from lightrft_like.data.types import Message, RowError

# These columns often hold the prompt once more, inside some template.
_RENDERED_COPIES = ("prompt", "query", "input", "text")
# These hold a final answer. The role's other columns may hold a worked solution or a source.
_FINAL_ANSWERS = (
    "answer", "reward_model.ground_truth", "ground_truth", "final_answer", "correct answer", "correct_answer",
)  # fmt: skip
_SHORT_TEXT = 20  # characters; a longer text is not part of another by chance
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?", re.ASCII)
_WORD = re.compile(r"[a-z0-9]+|\S")


def contains(whole: str, part: str) -> bool:
    """Whatever the white space, the case and the media markers. "1" is not in "12", nor "no" in "know"."""
    if part == whole:
        return True
    if len(part) > _SHORT_TEXT:
        return part in whole or "".join(_words(part)) in "".join(_words(whole))
    return f" {' '.join(_words(part))} " in f" {' '.join(_words(whole))} " or not _words(part)


def _words(text: str) -> list[str]:
    """Each run of Latin letters and digits, and each other character."""
    return _WORD.findall(MARKER.sub(" ", text).casefold())


def all_text(messages: list[Message]) -> str:
    return "\n".join(message.get("reasoning_content", "") + text_of(message["content"]) for message in messages)


def _clash(role: str, first: str, second: str) -> RowError:
    return RowError(
        f"the columns '{first}' and '{second}' could each be the {role}, and they disagree; "
        f"choose one with data.columns, as in {{{role}: {second}}}"
    )


def check_columns(cells: Cells, messages: list[Message], mapped: Collection[str], supervised: bool) -> None:
    """`messages` is all that the model will see of the row. A role that the user has `mapped` is settled."""
    # A pair's prompt may come from its sides, and then a single prompt column competes with it.
    if cells.header.candidates.get("prompt") != [cells.names["prompt"]]:
        _check_prompts(cells, messages, mapped)
    for role in cells.header.contested:
        if role not in cells.names:
            continue
        if role == "answer":
            if not (supervised and "completion" in cells.names):
                _check_answers(cells)
        elif role in ("system", "reasoning", "tools") or (role == "completion" and supervised):
            _check_same(cells, role)
    if "context" in cells.header.candidates and "prompt" not in mapped:
        _check_context(cells, messages)


def _check_prompts(cells: Cells, messages: list[Message], mapped: Collection[str]) -> None:
    taken = cells.values["prompt"]
    for name, value in cells.others("prompt"):
        if name == "input" and "context" in mapped:
            continue
        if repeats(value, messages, opening_only="answer" not in cells.names and isinstance(taken, str)):
            continue
        if name in _RENDERED_COPIES and isinstance(value, str) and all(contains(value, text) for text in _asked(taken)):
            continue
        raise _clash("prompt", cells.names["prompt"], name)


def repeats(value: Any, messages: list[Message], opening_only: bool = False) -> bool:
    """Whether all that this cell would give as a prompt is in the messages already."""
    whole = all_text(messages)
    try:
        return all(contains(whole, text) for text in _asked(value, opening_only))
    except RowError:
        return False


def _asked(value: Any, opening_only: bool = False) -> list[str]:
    """The texts that a cell would give as a prompt: of a dialogue, those up to its last user turn.

    With `opening_only`, a finished dialogue counts as one way to go on from its opening, as in UltraChat.
    """
    turns = None
    if holds_messages(value) and isinstance(listed := parsed(value), list | tuple):
        turns = messages_of(listed)
    elif isinstance(value, str):
        turns = transcript_of(value)
    if not turns:
        return [value] if isinstance(value, str) else []
    roles = [turn["role"] for turn in turns]
    if opening_only and roles[-1] == "assistant":
        turns = turns[: roles.index("assistant")]
    elif "user" in roles:
        turns = turns[: len(roles) - roles[::-1].index("user")]
    return [text_of(turn["content"]) for turn in turns]


def _check_context(cells: Cells, messages: list[Message]) -> None:
    context = dict(cells.others("context")).get("context")
    if isinstance(context, str) and not contains(all_text(messages), context):
        raise RowError(
            f"the column 'context' has text that is not in '{cells.names['prompt']}'; "
            "data.columns {context: context} puts it before the prompt, and {context: null} ignores it"
        )


def _check_answers(cells: Cells) -> None:
    first, taken = cells.names["answer"], cells.values["answer"]
    if first not in _FINAL_ANSWERS or "choices" in cells.names:  # one may be an option's letter, and one its text
        return
    for name, value in cells.others("answer"):
        comparable = name in _FINAL_ANSWERS and all(isinstance(key, str | int | float) for key in (taken, value))
        if comparable and not _same_answer(str(taken), str(value)):
            raise _clash("answer", first, name)


def _same_answer(first: str, second: str) -> bool:
    """The longer may be a solution or a sentence that states the shorter."""
    short, long = sorted((text.replace(",", "").strip() for text in (first, second)), key=len)
    if _NUMBER.fullmatch(short) and (numbers := _NUMBER.findall(long)):
        return float(short) in map(float, numbers)
    return long.endswith(f" {short}") or contains(long, short)


def _check_same(cells: Cells, role: str) -> None:
    taken = cells.values[role]
    for name, value in cells.others(role):
        if role == "tools":
            same = tools_of(value) in (None, tools_of(taken))
        else:
            texts = [
                all_text(messages_of(v)) if isinstance(v, list) and holds_messages(v) else v for v in (taken, value)
            ]
            same = contains(str(texts[0]), str(texts[1]))
        if not same:
            raise _clash(role, cells.names[role], name)
