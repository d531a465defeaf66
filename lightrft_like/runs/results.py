"""An exported folder, such as model/. It lists the files that we wrote, so that a later export spares all others."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from lightrft_like.runs import files
from lightrft_like.runs.checksums import sum_file

log = logging.getLogger(__name__)
MANIFEST = ".lightrft-like.json"


def start_draft(folder: Path) -> Path:
    """Where to write the files, until `publish_result` gives them their place."""
    shutil.rmtree(files.partial(folder), ignore_errors=True)
    return files.partial(folder)


def publish_result(folder: Path, source: Any) -> None:
    """`source` is any JSON value that identifies what the files were made from."""
    draft = files.partial(folder)
    written = {name: sum_file(draft / name) for name in files.files_under(draft)}
    files.write_text(draft / MANIFEST, json.dumps({"source": source, "files": written}))
    outdated = []
    if manifest := _read_manifest(folder):
        for name in files.files_under(folder):
            if name in manifest["files"] and sum_file(folder / name) == manifest["files"][name]:
                outdated.append(folder / name)
            elif name in written:
                kept = files.set_aside(folder / name, "kept")
                log.warning("%s was not as it had been exported, so it is kept as %s.", folder / name, kept.name)
    files.publish(folder, outdated)


def is_made_from(folder: Path, source: Any, checkpoint: Path) -> bool:
    """Whether the folder has all its files, and undamaged weights. The other files are the user's to edit."""
    manifest = _read_manifest(folder)
    if manifest is None:  # the first release wrote none, and its folders appeared whole or not at all
        saved = (checkpoint / ".metadata").stat().st_mtime
        return any(path.stat().st_mtime >= saved for path in folder.glob("*.safetensors"))
    if manifest["source"] != source or not all((folder / name).is_file() for name in manifest["files"]):
        return False
    weights = [name for name in manifest["files"] if name.endswith(".safetensors")]
    return all(sum_file(folder / name) == manifest["files"][name] for name in weights)


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return {"source": None, "files": {}}  # damaged, so no file is known to be ours
