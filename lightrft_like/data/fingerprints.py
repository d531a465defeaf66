"""Noticing that the data changed under a run."""

import zlib
from pathlib import Path

from lightrft_like.data.dataset import Dataset
from lightrft_like.data.types import Example


def row_digest(dataset: Dataset, row: int, example: Example) -> int:
    """Media counts by its file's name, so that a damaged file can be replaced."""
    cells = {name: value for name, value in example.columns.items() if isinstance(value, str | int | float)}
    names = [media.source.name for media in example.all_media if isinstance(media.source, Path)]
    sides = [[side.messages for side in example.sides], example.labels] if example.sides else []
    return zlib.crc32(ascii((row, example.messages, example.columns.get("answer"), names, cells, *sides)).encode())
