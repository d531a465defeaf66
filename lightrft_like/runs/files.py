"""A run's files, and writes that a crash or a full disk cannot leave half done. Nothing here imports torch."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lightrft_like.errors import UserError

Record = dict[str, Any]
PARTIAL, PREVIEWS = ".partial", "previews"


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
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(record: Record, default: Callable[[Any], str] = str) -> str:
    return json.dumps(_finite(record), default=default) + "\n"


def trajectory_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}.jsonl"


def trajectory_steps(folder: Path) -> list[int]:
    return sorted(int(path.stem[5:]) for path in folder.glob("step-*.jsonl") if path.stem[5:].isdecimal())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def write_bytes(path: Path, content: bytes) -> None:
    draft = partial(path.with_name(f"{path.name}.{os.getpid()}"))  # a job and `report` may write one page at once
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def publish(folder: Path) -> None:
    """Give `partial(folder)` its real name, once all of it is on the disk."""
    for path in [*partial(folder).rglob("*"), partial(folder)]:
        sync(path)
    replaced = folder.with_name(f".{folder.name}.old{PARTIAL}")
    shutil.rmtree(replaced, ignore_errors=True)
    if folder.exists():
        folder.rename(replaced)
    partial(folder).rename(folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def discard(folder: Path) -> None:
    """Renamed first, so that a half-deleted folder never has a real name."""
    folder.rename(partial(folder))
    shutil.rmtree(partial(folder))


def sweep(folder: Path) -> None:
    for path in folder.glob(f".*{PARTIAL}"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
