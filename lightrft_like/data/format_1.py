"""Checking the data against a checkpoint of format 1, whose checksum depends on how its release read the rows."""

import re
import zlib
from pathlib import Path
from typing import Any

from lightrft_like.data.dataset import Dataset, InvalidRow
from lightrft_like.data.fingerprints import rank_share, raw_rows
from lightrft_like.data.layouts.cells import parsed
from lightrft_like.data.layouts.messages import transcript_of
from lightrft_like.data.types import Example
from lightrft_like.distributed import World

_PLAIN_KEYS = {"role", "content", "from", "value"}
_PLAIN_ROLES = ("system", "user", "human", "assistant", "gpt")


def matches_format_1(dataset: Dataset, world: World, stored: int | None) -> bool | None:
    """Compare with the checksum in a checkpoint of format 1, which is over the rows as its release parsed them.

    None if it differs, but a change in how rows are parsed may be all that there is to it.
    """
    total = 0
    doubtful = False
    for row in rank_share(len(dataset), world):
        try:
            example = dataset.example(row)
        except InvalidRow:
            continue  # that release did not count such a row either
        if example is not None:
            total += _row_digest(row, example)
            doubtful = doubtful or _has_new_columns(example)
    if sum(world.gather(total)) == stored:
        return True
    cells = (cell for _, raw in raw_rows(dataset, world) for cell in raw.values())
    doubtful = doubtful or any(map(_has_unusual_messages, cells))
    return None if stored is not None and any(world.gather(doubtful)) else False


def _row_digest(row: int, example: Example) -> int:
    cells = {name: value for name, value in example.columns.items() if isinstance(value, str | int | float)}
    cells.pop("answer_is", None)  # parsing adds this one
    names = [media.source.name for media in example.all_media if isinstance(media.source, Path)]
    sides = [[side.messages for side in example.sides], example.labels] if example.sides else []
    return zlib.crc32(ascii((row, example.messages, example.columns.get("answer"), names, cells, *sides)).encode())


def _has_new_columns(example: Example) -> bool:
    """Whether it was read from a column that format 1 took no notice of, such as `reasoning` or `Final Answer`."""
    names = {str(name) for name in example.columns}
    respelled = {re.sub(r"[\s-]+", "_", name) for name in names} - names
    return bool(example.origins.keys() & {"history", "reasoning"} or respelled & set(example.origins.values()))


def _has_unusual_messages(cell: Any) -> bool:
    """Whether it is a transcript, or has a message with more than a role and a content, such as a tool call."""
    value = parsed(cell)
    if isinstance(value, str):
        return transcript_of(value) is not None
    for message in value if isinstance(value, list | tuple) else [value]:
        if isinstance(message, dict) and message.keys() & {"role", "from"}:
            fields = {key: item for key, item in message.items() if item is not None}
            if fields.keys() - _PLAIN_KEYS or fields.get("role", fields.get("from")) not in _PLAIN_ROLES:
                return True
    return False
