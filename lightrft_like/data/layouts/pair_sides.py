"""The two written sides of a preference pair -> the opening that they share, and the two replies."""

import itertools
import os.path
from collections.abc import Sequence
from typing import Any

from lightrft_like.data.layouts.cells import parsed
from lightrft_like.data.layouts.messages import check_weights, is_message, messages_of, transcript_of
from lightrft_like.data.layouts.rows import Layouts
from lightrft_like.data.types import Message, Row, RowError


def turns_of(value: Any) -> list[Message]:
    """A side is a reply's text, one message, or a list of them."""
    turns = parsed(value)
    turns = turns if isinstance(turns, list | tuple) else [turns]
    if isinstance(value, str | int | float) and not (turns and is_message(turns[0])):
        return [{"role": "assistant", "content": str(value)}]
    return messages_of(turns)


def split_sides(
    row: Row, layouts: Layouts, names: Sequence[str], values: Sequence[Any]
) -> tuple[str | list[Message] | None, list[list[Message]]]:
    """Whole conversations give up what they have in common, as in TRL. Replies to the row's prompt have no opening."""
    both = f"'{names[0]}' and '{names[1]}'"
    sides = [turns_of(value) for value in values]
    if not all(side and side[-1]["role"] == "assistant" for side in sides):
        raise RowError(f"{both} must each end in an assistant turn")
    opening: str | list[Message] | None = None
    if all(len(side) == 1 and side[0].keys() == {"role", "content"} for side in sides):
        opening, sides = _split_texts(row, layouts, sides)
    if any(side[0]["role"] != "assistant" for side in sides):
        turns = zip(sides[0][:-1], sides[1][:-1], strict=False)
        opening = [first for first, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], turns)]
        if not opening:
            raise RowError(f"the conversations in {both} do not begin alike")
        sides = [side[len(opening) :] for side in sides]
    for side in sides:
        check_weights(side)
        parts = (part for turn in side if isinstance(turn["content"], list) for part in turn["content"])
        if any(isinstance(part, dict) and part["type"] != "text" for part in parts):
            raise RowError(f"{both} may have media only in the turns that they share")
    return opening, sides


def _split_texts(row: Row, layouts: Layouts, sides: list[list[Message]]) -> tuple[str | None, list[list[Message]]]:
    """Two plain texts are replies to the row's prompt, or transcripts, or each the prompt and a reply in one."""
    texts = [side[0]["content"] for side in sides]
    if not all(isinstance(text, str) for text in texts):
        return None, sides
    prompt = layouts.columns.find(row, supervised=False).values.get("prompt")
    whole = _transcripts(texts)
    if layouts.splits_transcripts:
        if not whole and isinstance(prompt, str) and transcript_of(prompt + texts[0]):
            whole = _transcripts([prompt + text for text in texts])
        if whole:
            return None, whole
    if prompt is not None and not whole:
        return None, sides
    common = os.path.commonprefix(texts)  # noqa: RUF071 - not paths
    opening = common[: max(common.rfind(" "), common.rfind("\n"), 0)]  # no word is cut in two
    if not opening.strip():
        raise RowError("it has no prompt, and its two sides do not begin alike")
    return opening, [[{"role": "assistant", "content": text[len(opening) :]}] for text in texts]


def _transcripts(texts: list[str]) -> list[list[Message]] | None:
    sides = [turns for text in texts if (turns := transcript_of(text))]
    if len(sides) < len(texts):
        return None
    if any(side[-1]["role"] != "assistant" for side in sides):
        raise RowError("its transcripts must each end in an 'Assistant:' turn")
    return sides
