"""What a run's folder says about the run: its checkpoints' state.json, and config.yaml. Nothing here imports torch."""

import json
import re
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypedDict

import yaml

from lightrft_like.config import Config, load_config
from lightrft_like.config.resuming import keys_off_default, with_source_defaults
from lightrft_like.config.run_folders import GIVEN_KEYS_COMMENT
from lightrft_like.errors import UserError
from lightrft_like.runs import files

FORMAT_VERSION = 2
_READABLE_FORMATS = (1, 2)  # format 1 has no checksums, and a fingerprint of the parsed rows only
_CHECKPOINT_FILE = re.compile(r"state\.json|experience\.json|\.metadata|__\d+_\d+\.distcp")
_HEADER = "# The resolved configuration of this run, written by lightrft-like.\n"


class Branch(TypedDict):
    """Where a run with run.init_from began."""

    step: int  # of its source
    # Without run.max_steps, the run's length is counted from this step, at which this many rows had been drawn.
    pass_step: int
    pass_position: int


@dataclass
class LoopState:
    """The training loop's part of state.json. It describes the last whole step: an abandoned one leaves no trace."""

    step: int = 0
    position: int = 0  # rows drawn so far
    dropped_rows: int = 0
    skipped_steps: int = 0  # in a row, for a gradient that was not finite
    best: dict[str, Any] | None = None  # the step and the score of the best evaluation
    unlogged: files.Record | None = None  # the step's metrics, while they wait for its evaluation
    trainer: dict[str, Any] = field(default_factory=dict)  # a copy of `Trainer.state`
    branch: Branch | None = None

    @property
    def first_step(self) -> int:
        """The step count before this run had trained."""
        return self.branch["step"] if self.branch else 0

    def to_json(self) -> dict[str, Any]:
        values = dict(vars(self))
        if self.branch is None:
            del values["branch"]
        return values

    def load(self, stored: Mapping[str, Any]) -> None:
        for entry in fields(self):
            setattr(self, entry.name, stored.get(entry.name))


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


def find_checkpoints(source: Path, error_prefix: str = "") -> list[Path]:
    """Those that a user means by `source`: a run's folder, its checkpoints/ folder, or one checkpoint."""
    if saved := list_checkpoints(source / "checkpoints") or list_checkpoints(source):
        return saved
    if checkpoint_files(source):
        return [source]
    raise UserError(f"{error_prefix}'{source}' is neither a checkpoint nor a run's folder with one")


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
    version = state["format_version"]
    if version not in _READABLE_FORMATS:
        raise UserError(
            f"{checkpoint}: its format is {version}, and this release reads up to {FORMAT_VERSION}; upgrade"
        )
    stored_checksum = state.pop("crc32", None)
    if version > 1 and stored_checksum != _checksum(state):
        raise damaged(checkpoint, "state.json", "does not match its checksum")
    return state


def write_state(checkpoint: Path, state: Mapping[str, Any]) -> None:
    files.write_text(checkpoint / "state.json", json.dumps({**state, "crc32": _checksum(state)}, indent=2))


def _checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def write_config(folder: Path, config: Config, given: Collection[str]) -> None:
    settings = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
    files.write_text(folder / "config.yaml", f"{_HEADER}{GIVEN_KEYS_COMMENT}{', '.join(sorted(given))}\n{settings}")


def holds_run(folder: Path) -> bool:
    """Whether a job of ours has started in this folder."""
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
    if run := _run_of_latest(saved):
        return run
    has_logged_steps = any(record["step"] > 0 for record in files.read_records(folder / "metrics.jsonl"))
    if not (saved or has_logged_steps or (folder / "model").exists()):
        return None
    config = load_config(folder / "config.yaml")
    given_line = re.search(
        f"^{GIVEN_KEYS_COMMENT}(.*)", (folder / "config.yaml").read_text(encoding="utf-8"), re.MULTILINE
    )
    given = frozenset(given_line[1].split(", ")) if given_line else keys_off_default(config)
    return EarlierRun(_with_its_reading_rules(config), given)


def with_branch_defaults(config: Config, command: str) -> Config:
    """For a run that is about to start from run.init_from: the defaults that its source began with."""
    assert config.run.init_from
    source = _run_of_latest(find_checkpoints(Path(config.run.init_from).expanduser(), "run.init_from: "))
    if source is None or source.command != command:
        return config
    return with_source_defaults(config, command, source.config, source.given)


def _with_its_reading_rules(stored: Config) -> Config:
    """A stored configuration spells out every key. One that lacks this key was written under the first rules."""
    if "reading_rules" in stored.data.model_fields_set:
        return stored
    return stored.model_copy(update={"data": stored.data.model_copy(update={"reading_rules": 1})})


def _run_of_latest(checkpoints: list[Path]) -> EarlierRun | None:
    for checkpoint in reversed(checkpoints):
        with suppress(DamagedCheckpoint):  # the damage is reported when a checkpoint is chosen
            state = read_state(checkpoint)
            config = load_config(state["config"])
            given = frozenset(state.get("given") or keys_off_default(config))
            return EarlierRun(_with_its_reading_rules(config), given, state["command"], "model_fingerprints" in state)
    return None
