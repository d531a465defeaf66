"""What a run's folder says about the run: its checkpoints' state.json, and config.yaml. Nothing here imports torch."""

import json
import re
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lightrft_like.config import Config, load_config
from lightrft_like.config.resuming import keys_off_default
from lightrft_like.errors import UserError
from lightrft_like.runs import files

FORMAT_VERSION = 2
_READABLE_FORMATS = (1, 2)  # format 1 has no checksums, and a fingerprint of the parsed rows only
_CHECKPOINT_FILE = re.compile(r"state\.json|experience\.json|\.metadata|__\d+_\d+\.distcp")
_HEADER = "# The resolved configuration of this run, written by lightrft-like.\n"
_GIVEN = "# All are defaults but: "


class DamagedCheckpoint(UserError):
    """One of its files is missing, or is not as it was written."""


def damaged(checkpoint: Path, name: str, reason: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"{checkpoint} is damaged: {name} {reason}")


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}"


def checkpoint_files(checkpoint: Path) -> list[Path]:
    """The files that we wrote there, as opposed to those that a user has added."""
    return [path for path in checkpoint.glob("*") if _CHECKPOINT_FILE.fullmatch(path.name)]


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. A folder in which only a user's files are left is not a checkpoint."""
    named = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d{6,}", path.name)]
    return sorted(filter(checkpoint_files, named), key=lambda path: int(path.name.removeprefix("step-")))


def read_json(checkpoint: Path, name: str) -> Any:
    try:
        return json.loads((checkpoint / name).read_bytes())
    except OSError as error:
        raise damaged(checkpoint, name, f"cannot be read ({error.strerror})") from None
    except ValueError:
        raise damaged(checkpoint, name, "is not valid JSON") from None


def read_state(checkpoint: Path) -> dict[str, Any]:
    state = read_json(checkpoint, "state.json")
    if not isinstance(state, dict) or "format_version" not in state:
        raise damaged(checkpoint, "state.json", "has no format_version")
    if (found := state["format_version"]) not in _READABLE_FORMATS:
        raise UserError(f"{checkpoint}: its format is {found}, and this release reads up to {FORMAT_VERSION}; upgrade")
    if state.pop("crc32", None) != _checksum(state) and found > 1:
        raise damaged(checkpoint, "state.json", "does not match its checksum")
    return state


def write_state(checkpoint: Path, state: Mapping[str, Any]) -> None:
    files.write_text(checkpoint / "state.json", json.dumps({**state, "crc32": _checksum(state)}, indent=2))


def _checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def write_config(folder: Path, config: Config, given: Collection[str]) -> None:
    settings = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
    files.write_text(folder / "config.yaml", f"{_HEADER}{_GIVEN}{', '.join(sorted(given))}\n{settings}")


def holds_run(folder: Path) -> bool:
    stored = folder / "config.yaml"
    return stored.is_file() and stored.read_bytes().startswith(_HEADER.encode())


@dataclass(frozen=True)
class EarlierRun:
    config: Config
    given: frozenset[str]  # the keys that its user set
    command: str | None = None  # only a checkpoint records this
    knows_its_model: bool = False  # by fingerprints, so that the model may move


def earlier_run(folder: Path) -> EarlierRun | None:
    """The run that a job in this folder would go on with. None if nothing has been trained there."""
    if not holds_run(folder):
        return None
    saved = list_checkpoints(folder / "checkpoints")
    # A checkpoint comes first, since config.yaml may be the very file that the user has edited.
    for checkpoint in reversed(saved):
        with suppress(DamagedCheckpoint):  # the damage is reported when a checkpoint is chosen
            state = read_state(checkpoint)
            config = load_config(state["config"])
            given = frozenset(state.get("given") or keys_off_default(config))
            return EarlierRun(config, given, state["command"], "model_fingerprints" in state)
    steps = (record["step"] for record in files.read_records(folder / "metrics.jsonl"))
    if not (saved or (folder / "model").exists() or any(steps)):
        return None
    config = load_config(folder / "config.yaml")
    listed = re.search(f"^{_GIVEN}(.*)", (folder / "config.yaml").read_text(encoding="utf-8"), re.MULTILINE)
    return EarlierRun(config, frozenset(listed[1].split(", ")) if listed else keys_off_default(config))
