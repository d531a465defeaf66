"""A run's files, and writes that a crash or a full disk cannot leave half done. Nothing here imports torch."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lightrft_like.errors import UserError

Record = dict[str, Any]
PREVIEWS = "previews"  # the folder in trajectories/ for small copies of media
_DRAFT_SUFFIX = ".partial"
# The names of our drafts, spelt out because a user's own file may end in .partial too.
_DRAFT = re.compile(
    r"\.(step-\d{6,}|step-\d{6,}\.jsonl|model|model-ema|base-model|adapter"
    r"|(config\.yaml|metrics\.jsonl|report\.html|step-\d{6,}\.jsonl|[0-9a-f]{24}\.\w+)\.\d+"  # files, with a process id
    r"|[0-9a-f]{32})\.partial"  # the marker by which ranks see that they share the folder
)


@dataclass(frozen=True)
class Attachment:
    """Bytes in a trajectory. They are stored once, in PREVIEWS, and the line gets their name."""

    content: bytes
    ending: str

    @cached_property
    def name(self) -> str:
        return f"{hashlib.sha256(self.content).hexdigest()[:24]}.{self.ending}"


def read_records(path: Path) -> list[Record]:
    """A last line that a crash cut short is left out."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except json.JSONDecodeError as error:
        raise UserError(f"{path}: remove the damaged line {error.doc:.80}") from None


def _finite(value: Any) -> Any:
    """The value with null for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(record: Record, default: Callable[[Any], str] = str) -> str:
    return json.dumps(_finite(record), default=default) + "\n"


def trajectory_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}.jsonl"


def trajectory_steps(folder: Path) -> list[int]:
    numbers = (path.stem.removeprefix("step-") for path in folder.glob("step-*.jsonl"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_path(path: Path) -> Path:
    """The hidden name under which a file or a folder is written, until it is whole."""
    return path.with_name(f".{path.name}{_DRAFT_SUFFIX}")


def write_bytes(path: Path, content: bytes) -> None:
    """Replace the file atomically."""
    # The process id is in the name, because a job and `report` may write one page at once.
    draft = draft_path(path.with_name(f"{path.name}.{os.getpid()}"))
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def files_under(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def publish(folder: Path, outdated: Collection[Path] = ()) -> None:
    """Give `draft_path(folder)` its real name, once all of it is on the disk.

    If the folder exists, its `outdated` files and those with the new files' names go, and all others stay.
    """
    draft = draft_path(folder)
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    if not folder.exists():
        draft.rename(folder)
        sync(folder.parent)
        return
    names = files_under(draft)
    # All old files go before a new one comes, so that a crash cannot leave a mixture that loads.
    for path in [*outdated, *(folder / name for name in names)]:
        path.unlink(missing_ok=True)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft / name, folder / name)
    sync(folder)
    shutil.rmtree(draft)


def discard(folder: Path, our_files: Collection[Path]) -> None:
    """Delete `our_files`, and the folder if it holds nothing else."""
    if set(folder.iterdir()) <= set(our_files):
        folder.rename(draft_path(folder))  # so that a half-deleted folder never has a real name
        shutil.rmtree(draft_path(folder))
    else:
        for path in our_files:
            path.unlink()


def set_aside(path: Path, prefix: str) -> Path:
    """Rename a file or a folder to a free name that starts with `prefix`, and return that."""
    target = path.with_name(f"{prefix}-{path.name}")
    number = 1
    while target.exists():
        number += 1
        target = path.with_name(f"{prefix}-{number}-{path.name}")
    return path.rename(target)


def remove_drafts(folder: Path) -> None:
    """Delete what a crash has left half written."""
    for path in folder.glob(f".*{_DRAFT_SUFFIX}"):
        if not _DRAFT.fullmatch(path.name):
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
