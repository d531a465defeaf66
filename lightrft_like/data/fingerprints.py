"""Noticing that the data changed under a run."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from lightrft_like.data.dataset import Dataset
from lightrft_like.data.types import Row, RowError
from lightrft_like.distributed import World


def raw_rows(dataset: Dataset, world: World) -> Iterator[tuple[int, Row]]:
    """This rank's share of the rows as they are stored, each with its number. One that cannot be read is empty."""
    first = 0
    for table in dataset.tables:
        for index in rank_share(len(table), world):
            try:
                yield first + index, table.row(index)
            except RowError:
                yield first + index, {}
        first += len(table)


def rank_share(count: int, world: World) -> range:
    return range(count * world.rank // world.size, count * (world.rank + 1) // world.size)


def data_fingerprint(dataset: Dataset, world: World) -> str:
    """Of all of every row, as it is stored, so that it does not depend on how rows are parsed.

    A media file counts by its name, so that a damaged file can be replaced. The ranks share the rows.
    """
    total = 0
    for number, row in raw_rows(dataset, world):
        total += int.from_bytes(hashlib.blake2b(f"{number} {_row_text(row)}".encode(), digest_size=8).digest())
    return f"{sum(world.gather(total)) % 2**64:016x}"  # a sum does not depend on the number of ranks


def _row_text(row: Row) -> str:
    cells = [(str(name), _without_folder(row[name])) for name in sorted(row, key=str)]
    try:
        return _ENCODER.encode(cells)
    except TypeError:  # a mapping has keys that JSON does not allow, such as tuples
        return _ENCODER.encode(_with_text_keys(cells))


def _without_folder(cell: Any) -> Any:
    """`datasets` gives a media file's absolute path, which changes when its cache or the project moves."""
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"} and isinstance(cell["path"], str):
        return {"bytes": cell["bytes"], "path": Path(cell["path"]).name}
    if isinstance(cell, list) and cell and isinstance(cell[0], dict):
        return [_without_folder(item) for item in cell]
    return cell


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return [_with_text_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _stand_in(value: Any) -> Any:
    """For a value that JSON does not have. It must be the same in every process."""
    if isinstance(value, bytes | bytearray):
        return [len(value), zlib.crc32(value)]
    if isinstance(value, Image.Image):
        return getattr(value, "filename", None) or [value.mode, value.size, _pixels(value)]
    if isinstance(value, torch.Tensor):
        return [value.shape, value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()]
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.hasobject else [value.shape, value.tobytes()]
    if isinstance(value, np.generic):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_ENCODER.encode, value))
    if isinstance(value, Mapping):
        return _with_text_keys(dict(value))
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))  # a path, a date, a decimal, or an object of the user's own


def _pixels(image: Image.Image) -> bytes | None:
    try:
        return image.tobytes()
    except OSError:
        return None  # the row is refused, with its number, when the picture is used


_ENCODER = json.JSONEncoder(default=_stand_in)
