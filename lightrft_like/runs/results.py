"""An exported folder, such as model/. Its manifest lists our files, so that a later export spares all others."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from lightrft_like.runs import files
from lightrft_like.runs.checksums import file_checksum
from lightrft_like.runs.model_card import CARD_FILE

log = logging.getLogger(__name__)
MANIFEST = ".lightrft-like.json"


def start_draft(folder: Path) -> Path:
    """Returns the temporary folder to write the files to. `publish_result` then moves them into `folder`."""
    draft = files.draft_path(folder)
    shutil.rmtree(draft, ignore_errors=True)
    return draft


def publish_result(folder: Path, source: Any) -> None:
    """Move the draft's files into `folder`. `source` is any JSON value that identifies what they were made from."""
    draft = files.draft_path(folder)
    manifest = _read_manifest(folder)
    exported_before = manifest["files"] if manifest else {}
    present = files.files_under(folder)
    unedited = [
        name for name in present if name in exported_before and file_checksum(folder / name) == exported_before[name]
    ]
    if CARD_FILE in present and CARD_FILE not in unedited:
        (draft / CARD_FILE).unlink()
        log.info("%s is your own, so it stays as it is.", folder / CARD_FILE)

    written = {name: file_checksum(draft / name) for name in files.files_under(draft)}
    files.write_text(draft / MANIFEST, json.dumps({"source": source, "files": written}))
    for name in present:
        if name not in written or name in unedited or file_checksum(folder / name) == written[name]:
            continue
        # Without a manifest there is no telling what the user has edited. Weights are too large to keep on a guess.
        if manifest or not name.endswith(".safetensors"):
            kept = files.set_aside(folder / name, "kept")
            log.warning("%s may hold edits of yours, so it is kept as %s.", folder / name, kept.name)
    files.publish(folder, outdated=[folder / name for name in unedited])


def is_made_from(folder: Path, source: Any, checkpoint: Path) -> bool:
    """Whether the folder has all its files, and undamaged weights. The other files are the user's to edit."""
    manifest = _read_manifest(folder)
    if manifest is None:  # a run with checkpoints of format 1 wrote none, and its folders appeared whole or not at all
        saved_at = (checkpoint / ".metadata").stat().st_mtime
        return any(path.stat().st_mtime >= saved_at for path in folder.glob("*.safetensors"))
    if manifest["source"] != source or not all((folder / name).is_file() for name in manifest["files"]):
        return False
    weight_files = [name for name in manifest["files"] if name.endswith(".safetensors")]
    return all(file_checksum(folder / name) == manifest["files"][name] for name in weight_files)


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return {"source": None, "files": {}}  # damaged, so no file is known to be ours
