"""Checksums of large files, with the reading shared among the ranks. Nothing here imports torch."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, TypeVar

if TYPE_CHECKING:
    from lightrft_like.distributed import World

T = TypeVar("T")
BLOCK_BYTES = 2**28  # a file has one checksum per block, so that any number of ranks can share it
_READ_BYTES = 2**22


class FileSum(TypedDict):
    size: int
    crc32: list[int | None]  # per block; None where it could not be read


def share_of(items: Sequence[T], world: "World") -> Sequence[T]:
    return items[len(items) * world.rank // world.size : len(items) * (world.rank + 1) // world.size]


def sum_files(folder: Path, sizes: Mapping[str, int], world: "World") -> dict[str, FileSum]:
    """`sizes` has the files' names and their sizes in bytes. All ranks call this, and all get the whole result."""
    blocks = [(name, start) for name, size in sizes.items() for start in range(0, size, BLOCK_BYTES)]
    own = [_sum_block(folder / name, start) for name, start in share_of(blocks, world)]
    sums = {name: FileSum(size=size, crc32=[]) for name, size in sizes.items()}
    for (name, _), checksum in zip(blocks, world.concatenate(own), strict=True):
        sums[name]["crc32"].append(checksum)
    return sums


def sum_file(path: Path) -> FileSum:
    """In this process alone."""
    size = path.stat().st_size
    return FileSum(size=size, crc32=[_sum_block(path, start) for start in range(0, size, BLOCK_BYTES)])


def _sum_block(path: Path, start: int) -> int | None:
    """A file that cannot be read raises nothing, since the other ranks wait for this one's result."""
    checksum = 0
    try:
        with path.open("rb") as file:
            file.seek(start)
            left = BLOCK_BYTES
            while left and (piece := file.read(min(left, _READ_BYTES))):
                checksum = zlib.crc32(piece, checksum)
                left -= len(piece)
    except OSError:
        return None
    return checksum
