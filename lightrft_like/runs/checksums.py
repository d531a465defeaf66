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


class FileChecksum(TypedDict):
    size: int
    crc32: list[int | None]  # per block; None where it could not be read


def this_ranks_share(items: Sequence[T], world: "World") -> Sequence[T]:
    start = len(items) * world.rank // world.size
    end = len(items) * (world.rank + 1) // world.size
    return items[start:end]


def file_checksums(folder: Path, sizes: Mapping[str, int], world: "World") -> dict[str, FileChecksum]:
    """`sizes` has the files' names and their sizes in bytes. All ranks call this, and all get the whole result."""
    blocks = [(name, start) for name, size in sizes.items() for start in range(0, size, BLOCK_BYTES)]
    local_crcs = [_block_crc(folder / name, start) for name, start in this_ranks_share(blocks, world)]
    checksums = {name: FileChecksum(size=size, crc32=[]) for name, size in sizes.items()}
    for (name, _), crc in zip(blocks, world.concatenate(local_crcs), strict=True):
        checksums[name]["crc32"].append(crc)
    return checksums


def file_checksum(path: Path) -> FileChecksum:
    """The checksum of one file, read by this process alone."""
    size = path.stat().st_size
    return FileChecksum(size=size, crc32=[_block_crc(path, start) for start in range(0, size, BLOCK_BYTES)])


def _block_crc(path: Path, start: int) -> int | None:
    """A file that cannot be read raises nothing, since the other ranks wait for this one's result."""
    crc = 0
    try:
        with path.open("rb") as file:
            file.seek(start)
            remaining = BLOCK_BYTES
            while remaining and (chunk := file.read(min(remaining, _READ_BYTES))):
                crc = zlib.crc32(chunk, crc)
                remaining -= len(chunk)
    except OSError:
        return None
    return crc
