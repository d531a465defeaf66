"""How release 0.1.0 chose files and splits. A run that it began keeps these rules, and so keeps its rows."""

import re
from collections.abc import Collection
from pathlib import Path

from lightrft_like.data.files.names import FORMATS
from lightrft_like.data.files.splits import choose_split
from lightrft_like.errors import UserError

_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test", "testmini")


def files_of_folder(folder: Path, role: str, split: str | None) -> tuple[list[Path], str | None]:
    """The files with the split's name as a word in their path; or all, with the split still to be picked from them."""
    for pattern in ("*", "data/*", "**/*"):
        files = sorted(file for file in folder.glob(pattern) if file.suffix.lower() in FORMATS and file.name[0] != ".")
        if files:
            break
    else:
        raise UserError(f"data.{role}: '{folder}' holds no {', '.join(FORMATS)} file")
    words = {file: set(re.split(r"[^a-z0-9]+", str(file.relative_to(folder)).lower())) for file in files}
    available = [
        name for name in ("train", *_HELD_OUT, split) if name and any(name in found for found in words.values())
    ]
    if not available:
        return files, split
    chosen = choose_split(available, role, split, str(folder))
    return [file for file in files if chosen in words[file]], None


def choose_values(values: Collection[str], role: str) -> set[str]:
    """A `split` column counted only if it had both training and held-out rows."""
    training = {value for value in values if value.lower() == "train"}
    held_out = {value for value in values if value.lower() in _HELD_OUT}
    if training and held_out:
        return held_out if role == "eval" else training
    return set(values)
