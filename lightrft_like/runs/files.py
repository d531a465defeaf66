"""Writes that a crash or a full disk cannot leave half done."""

import os
import shutil
from pathlib import Path

PARTIAL = ".partial"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def write_text(path: Path, text: str) -> None:
    partial(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    sync(partial(path))
    partial(path).replace(path)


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
