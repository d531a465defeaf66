"""What may name a source. It imports little, so that a mistyped path is refused at once."""

import re
from pathlib import Path

from lightrft_like.config import Source
from lightrft_like.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")


def check_name(source: Source, role: str) -> None:
    """It exists, or it may be a hub id."""
    path = Path(source.path).expanduser()
    if path.exists() and source.subset:
        raise UserError(f"data.{role}: subset has no effect on '{path}', which is not a hub set")
    if not path.exists() and (path.suffix.lower() in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.path)):
        raise UserError(f"data.{role}: '{source.path}' does not exist")
