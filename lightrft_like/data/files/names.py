"""What may name a source. It imports little, so that a mistyped path is refused at once."""

import glob
import re
from pathlib import Path

from lightrft_like.config import Source
from lightrft_like.errors import UserError

FORMATS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def format_of(path: Path) -> str | None:
    """Such as '.jsonl', also for 'train.JSONL.gz'."""
    suffix = uncompressed_name(path).suffix.lower()
    return suffix if suffix in FORMATS else None


def is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not path.exists()


def check_name(source: Source, role: str) -> None:
    """It exists, or it is a glob that matches something, or it may be a hub id."""
    path = Path(source.path).expanduser()
    if source.subset and (path.is_file() or is_glob(path)):
        raise UserError(f"data.{role}: subset has no effect on '{path}', which is not a folder or a hub set")
    if is_glob(path):
        if not any(glob.iglob(str(path), recursive=True)):
            raise UserError(f"data.{role}: no file matches '{source.path}'")
    elif not path.exists() and (format_of(path) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.path)):
        raise UserError(f"data.{role}: '{source.path}' does not exist")
