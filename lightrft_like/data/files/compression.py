"""Compressed files are unpacked once into the `datasets` cache, because rows are read in random order."""

import bz2
import gzip
import hashlib
import lzma
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from lightrft_like.data.files.limits import check_expansion
from lightrft_like.data.files.names import COMPRESSIONS
from lightrft_like.errors import UserError, first_line


def unpacked(path: Path) -> Path:
    """The file itself, unless it is compressed."""
    if path.suffix.lower() not in COMPRESSIONS:
        return path
    from datasets import config  # takes a second, which plain files need not pay
    from filelock import FileLock

    try:
        with path.open("rb") as file:
            copy = Path(config.EXTRACTED_DATASETS_PATH) / hashlib.file_digest(file, "sha256").hexdigest()
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_suffix(".lock")):  # one rank unpacks, and the others wait for it
            if not copy.exists():
                _unpack(path, copy)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"{path}: it cannot be unpacked: {first_line(error)}") from None
    return copy


def _unpack(path: Path, copy: Path) -> None:
    """`datasets` has extractors too, but they set no limit on what they write."""
    partial = copy.with_suffix(".partial")
    try:
        with path.open("rb") as raw, _open(raw, path.suffix.lower()) as source, partial.open("wb") as target:
            while block := source.read(2**20):
                target.write(block)
                check_expansion(path, raw.tell(), target.tell())  # as far as it has come, to stop early
        partial.rename(copy)
    finally:
        partial.unlink(missing_ok=True)


def _open(raw: BinaryIO, suffix: str) -> Any:
    import pyarrow

    if suffix == ".zst":
        return pyarrow.input_stream(raw, compression="zstd")
    modules: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
    return modules[suffix].open(raw)
