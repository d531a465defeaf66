"""checkpoints/step-N: tensors in torch.distributed.checkpoint's format, and state.json for the rest."""

import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch.distributed.checkpoint as dcp
from torch import Tensor

from lightrft_like.distributed import World
from lightrft_like.errors import TrainingError, UserError, first_line
from lightrft_like.runs import files

FORMAT_VERSION = 1


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. Only whole ones ever have such a name."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def read_state(checkpoint: Path) -> dict[str, Any]:
    try:
        state = json.loads((checkpoint / "state.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{checkpoint}: damaged ({error}); remove it to resume from an earlier checkpoint") from None
    if state.get("format_version") != FORMAT_VERSION:
        found = state.get("format_version")
        raise UserError(f"{checkpoint}: its format is {found}, and this release reads {FORMAT_VERSION}; upgrade")
    return state


def read_experience(checkpoint: Path) -> Any:
    try:
        return json.loads((checkpoint / "experience.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{checkpoint}: damaged ({error}); remove it to resume from an earlier checkpoint") from None


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(assuming the intent|single process).*")
        yield


def _cause(error: dcp.CheckpointException) -> str:
    failure = next(iter(error.failures.values()))[0]
    return first_line(failure.__context__ or failure)


def _read(checkpoint: Path, tensors: dict[str, Any], alone: bool = False) -> None:
    try:
        with _quiet():
            dcp.load(tensors, checkpoint_id=checkpoint, no_dist=alone)
    except dcp.CheckpointException as error:
        raise UserError(f"{checkpoint}: cannot be read ({_cause(error)}); remove it to use an earlier one") from None


def read_weights(checkpoint: Path, part: str, weights: dict[str, Tensor]) -> None:
    """Fill those of `weights` that were trained, in this process alone."""
    prefix = f"{part}.model."
    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    names = [key.removeprefix(prefix) for key in stored if key.startswith(prefix)]
    if unknown := [name for name in names if name not in weights]:
        raise UserError(f"{checkpoint}: it has the weight '{unknown[0]}', which the base model lacks")
    _read(checkpoint, {prefix + name: weights[name] for name in names}, alone=True)


class Saved(Protocol):
    def state(self) -> dict[str, Any]: ...

    def load_state(self, read: Callable[[dict[str, Any]], None]) -> None: ...


class Checkpoints:
    def __init__(self, folder: Path, keep: int, world: World) -> None:
        self.folder, self.keep, self.world = folder, keep, world

    def latest(self) -> Path | None:
        return self.world.on_main(lambda: next(reversed(list_checkpoints(self.folder)), None))

    def save(self, state: Mapping[str, Any], parts: Mapping[str, Saved], experience: Any = None) -> None:
        target = self._path(state["step"])
        try:
            with _quiet():
                dcp.save({name: part.state() for name, part in parts.items()}, checkpoint_id=files.partial(target))
        except dcp.CheckpointException as error:
            self.world.on_main(lambda: shutil.rmtree(files.partial(target), ignore_errors=True))
            raise TrainingError(f"{target}: saving failed ({_cause(error)}); earlier checkpoints are whole") from None

        def finish() -> None:
            _write_state(files.partial(target), state)
            if experience is not None:
                files.write_text(files.partial(target) / "experience.json", json.dumps(experience))
            files.publish(target)
            self._prune(state)

        self.world.on_main(finish)

    def restate(self, state: Mapping[str, Any]) -> None:
        """Replace the small state of a checkpoint whose tensors are still right."""
        self.world.on_main(lambda: _write_state(self._path(state["step"]), state))
        self.world.on_main(lambda: self._prune(state))

    def load(self, checkpoint: Path, parts: Mapping[str, Saved]) -> None:
        for name, part in parts.items():
            part.load_state(lambda state, name=name: _read(checkpoint, {name: state}))  # type: ignore[misc]

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def _prune(self, state: Mapping[str, Any]) -> None:
        for old in list_checkpoints(self.folder)[: -self.keep]:
            if not (state["best"] and old == self._path(state["best"]["step"])):
                files.discard(old)


def _write_state(folder: Path, state: Mapping[str, Any]) -> None:
    files.write_text(folder / "state.json", json.dumps({"format_version": FORMAT_VERSION, **state}, indent=2))
