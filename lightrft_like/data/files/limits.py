"""Limits on a row's size, nesting and text, and on how far a file may expand. docs/data.md states them."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from lightrft_like.config import escapes
from lightrft_like.data.types import Example, RowError
from lightrft_like.errors import UserError

MAX_ROW_BYTES = 256 * 2**20  # roomy, since a row may embed a video as a data URI, or the tests of a program
MAX_DEPTH = 64
MAX_CONTAINERS = 2_000_000  # an empty list takes 3 bytes of JSON, and 60 of memory
MAX_LITERAL_ITEMS = 200_000  # Python's parser takes about 1 KB for each
MAX_TEXT = 10_000_000  # characters for the model to read: over two million tokens
MAX_EXPANSION = 200
_FREE_EXPANSION_BYTES = 16 * 2**20  # up to here, any ratio is harmless

TOO_LARGE = f"it is larger than {MAX_ROW_BYTES // 2**20} MB, which is the limit for a row; keep large media in files"
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, which is the limit for a row"
TOO_MANY = f"it has more than {MAX_CONTAINERS:,} lists and objects, which is the limit for a row"
_NUMBERS = {int, float}
_JSON_STRING = re.compile(r""""(?:[^"\\]++|\\.)*+"?""")
_PYTHON_STRING = re.compile(rf"""{_JSON_STRING.pattern}|'(?:[^'\\]++|\\.)*+'?""")


def parse_json(text: str) -> Any:
    """`json.loads` for a row or a cell. What would exhaust the memory or the stack is a RowError."""
    if len(text) > MAX_CONTAINERS and _brackets(text) > MAX_CONTAINERS:
        structure = _JSON_STRING.sub("", text)
        if _brackets(structure) > MAX_CONTAINERS:
            raise RowError(TOO_MANY)
    try:
        return json.loads(text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None


def parse_literal(text: str) -> Any:
    """`ast.literal_eval` for a cell that pandas wrote. What would exhaust the memory or the stack is a RowError."""
    if len(text) > MAX_LITERAL_ITEMS and _PYTHON_STRING.sub("", text).count(",") > MAX_LITERAL_ITEMS:
        raise RowError(f"a cell lists more than {MAX_LITERAL_ITEMS:,} items, which is the limit unless it is JSON")
    try:
        return ast.literal_eval(text)
    except (RecursionError, MemoryError):  # the parser raises the latter when its own stack is full
        raise RowError(TOO_DEEP) from None


def _brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def check_size(row: Any) -> None:
    """Bytes, arrays and pictures do not count here: data.media has the limits for them."""
    size = containers = 0
    level = [row]
    for _ in range(MAX_DEPTH):
        deeper = []
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            size += len(items)
            if len(items) > 64 and set(map(type, items)) <= _NUMBERS:
                continue  # a waveform or token ids, which would be slow to visit one by one
            for item in items:
                if isinstance(item, str):
                    size += len(item)
                elif isinstance(item, (dict, list, tuple)):  # a tuple of types is faster than a union
                    deeper.append(item)
            if containers + len(deeper) > MAX_CONTAINERS:
                raise RowError(TOO_MANY)
        if size > MAX_ROW_BYTES:
            raise RowError(TOO_LARGE)
        if not deeper:
            return
        containers += len(deeper)
        level = deeper
    raise RowError(TOO_DEEP)


def checked_text(example: Example, refuse_escapes: bool = True) -> str:
    """What the model reads, and the answer, as one string. Other columns may hold anything."""
    texts: list[str] = []
    for side in example.sides or [example]:
        side_texts = _texts([side.messages, side.tools])
        if sum(map(len, side_texts)) > MAX_TEXT:
            raise RowError(f"its text has more than {MAX_TEXT:,} characters, which is the limit for a row")
        texts += side_texts
    answer = example.columns.get("answer")
    texts += _texts([answer]) or [str(answer)]
    text = "\0".join(texts)
    # A run's own samples are what they are.
    if refuse_escapes and not example.recorded and (match := escapes.IN_DATA.search(text)):
        raise RowError(f"it holds {escapes.describe(match)}; in JSON and Python strings, double the backslash")
    return text


def _texts(container: Any) -> list[str]:
    texts = []
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, (dict, list, tuple)):
            texts += _texts(item)
    return texts


def check_expansion(path: Path, stored: int, expanded: int) -> None:
    if expanded > max(_FREE_EXPANSION_BYTES, MAX_EXPANSION * stored):
        raise UserError(
            f"{path}: it unpacks to more than {MAX_EXPANSION} times its size, which is the limit; "
            "if that is right, store it without compression"
        )
